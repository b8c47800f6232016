// Times f32 `dot` beside other BLAS libraries, called from C++, and beside the read ceiling.
//
//   bench_dot [LIBRARY...]      each the path of libmkl_rt or of an OpenBLAS
//
// Every round takes one sample of each contender; the figures are medians over the rounds. The exit
// status is not zero if a result of ours is wrong.
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/buffer.hpp"
#include "slantile/slantile.hpp"

namespace {

constexpr int kRounds = 11;
constexpr int64_t kLongest = int64_t{1} << 27;
constexpr int64_t kValuesPerSample = int64_t{1} << 25;
constexpr double kTolerance = 1e-6;  // of sum(|x * y|)

struct Job {
  int64_t n;
  const float* x;
  const float* y;
  int64_t increment;
};

struct Contender {
  std::string name;
  std::function<float(const Job&)> dot;
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// A library's workers spin for a while after a call, on the cores that the next one needs.
void wait_for_idle_workers() {
  const double deadline = now() + 0.5;
  for (int running = 2; running > 1 && now() < deadline;) {
    running = 0;
    std::error_code without_proc;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", without_proc)) {
      std::string status;
      std::getline(std::ifstream(task.path() / "stat"), status);
      if (status.find(") R ") != std::string::npos) ++running;
    }
  }
}

void call_if_present(void* library, const char* name, int value) {
  if (void* setter = dlsym(library, name)) reinterpret_cast<void (*)(int)>(setter)(value);
}

template <class Int>
Contender calling(const char* name, void* sdot) {
  const auto function =
      reinterpret_cast<float (*)(Int, const float*, Int, const float*, Int)>(sdot);
  return {name, [function](const Job& job) {
            const auto increment = static_cast<Int>(job.increment);
            return function(static_cast<Int>(job.n), job.x, increment, job.y, increment);
          }};
}

Contender load_peer(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  constexpr int kMklGnuThreads = 3;  // as in `slantile bench`: one OpenMP runtime in the process
  call_if_present(library, "MKL_Set_Threading_Layer", kMklGnuThreads);
  for (const char* setter :
       {"MKL_Set_Num_Threads", "openblas_set_num_threads", "scipy_openblas_set_num_threads64_"}) {
    call_if_present(library, setter, static_cast<int>(slantile::get_num_threads()));
  }
  if (void* numpy_sdot = dlsym(library, "scipy_cblas_sdot64_")) {
    return calling<int64_t>("OpenBLAS", numpy_sdot);
  }
  void* sdot = dlsym(library, "cblas_sdot");
  if (sdot == nullptr) throw std::runtime_error(path + " has no cblas_sdot");
  const bool is_mkl = dlsym(library, "MKL_Set_Num_Threads") != nullptr;
  return calling<int>(is_mkl ? "MKL" : std::filesystem::path(path).filename().c_str(), sdot);
}

/// The values lie on huge pages, as NumPy's arrays and the read ceiling's buffer do.
slantile::Buffer random_values(int64_t count, std::minstd_rand& random) {
  slantile::Buffer memory = slantile::allocate(count * int64_t{sizeof(float)});
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::generate_n(reinterpret_cast<float*>(memory.get()), count, [&] { return uniform(random); });
  return memory;
}

double seconds_per_call(const Contender& contender, const Job& job) {
  const int64_t calls = std::max<int64_t>(kValuesPerSample / job.n, 1);
  wait_for_idle_workers();
  for (int64_t call = 0; call < calls / 4; ++call) contender.dot(job);
  const double start = now();
  for (int64_t call = 0; call < calls; ++call) contender.dot(job);
  return (now() - start) / static_cast<double>(calls);
}

/// Prints one comparison, and returns whether the first contender's result is right.
bool compare(const std::vector<Contender>& contenders, const Job& job,
             const slantile::ReadProbe& probe) {
  const int64_t step = std::abs(job.increment);
  double exact = 0;
  double magnitude = 0;
  for (int64_t i = 0; i < job.n * step; i += step) {
    const double product = double{job.x[i]} * job.y[i];
    exact += product;
    magnitude += std::abs(product);
  }
  const auto error_of = [&](const Contender& each) {
    return std::abs(each.dot(job) - exact) / magnitude;
  };

  std::vector<std::vector<double>> seconds(contenders.size());
  std::vector<double> ceiling;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < contenders.size(); ++i) {
      seconds[i].push_back(seconds_per_call(contenders[i], job));
      if (i == 0 && job.n == kLongest) ceiling.push_back(probe.measure());
    }
  }

  // Skipped elements share their cache lines, so they are read too.
  const double bytes = 2 * sizeof(float) * static_cast<double>(job.n * step);
  const double ours = median(seconds[0]);
  std::printf("\nn = 2^%d, increment %d\n", std::ilogb(job.n), static_cast<int>(job.increment));
  for (size_t i = 0; i < contenders.size(); ++i) {
    const double time = median(seconds[i]);
    std::printf("  %-13s%7.1f GB/s %7.2fx %11.2f us   error %.1e\n", contenders[i].name.c_str(),
                bytes / time / 1e9, time / ours, time * 1e6, error_of(contenders[i]));
  }
  if (!ceiling.empty()) {
    std::printf("  %-13s%7.1f GB/s %7.0f%%\n", "read ceiling", median(ceiling) / 1e9,
                100 * bytes / ours / median(ceiling));
  }
  std::fflush(stdout);
  return error_of(contenders[0]) <= kTolerance;
}

void run(const std::vector<std::string>& libraries) {
  std::vector<Contender> contenders{{"slantile", [](const Job& job) {
                                       return slantile::dot(job.n, job.x, job.increment, job.y,
                                                            job.increment);
                                     }}};
  for (const std::string& path : libraries) contenders.push_back(load_peer(path));

  const slantile::Info info = slantile::info();
  std::printf("%s, %s, threads: %d\n", info.cpu.c_str(), info.isa.c_str(),
              static_cast<int>(info.threads));
  std::puts("Ratios are slantile's speed over that line's. Errors are shares of sum(|x * y|).");
  const slantile::ReadProbe probe;
  std::minstd_rand random;  // shared, since two generators with small seeds would correlate
  const slantile::Buffer x = random_values(2 * kLongest, random);
  const slantile::Buffer y = random_values(2 * kLongest, random);
  for (const int64_t increment : {1, 2, -1}) {
    for (const int64_t n : {int64_t{1} << 15, int64_t{1} << 20, kLongest}) {
      const Job job{n, reinterpret_cast<const float*>(x.get()),
                    reinterpret_cast<const float*>(y.get()), increment};
      if (!compare(contenders, job, probe)) throw std::runtime_error("slantile's result is wrong");
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  try {
    run({arguments + 1, arguments + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_dot: %s\n", error.what());
    return 1;
  }
}
