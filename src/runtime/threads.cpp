// Unless a context has a team, workers come from OpenMP, so that a process that also runs PyTorch
// has one pool and not two that fight for the cores.
#include "runtime/threads.hpp"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/environment.hpp"
#include "base/fail.hpp"
#include "base/math.hpp"
#include "runtime/context.hpp"
#include "runtime/cpu_info.hpp"
#include "runtime/float_mode.hpp"
#include "runtime/team.hpp"

namespace slantile::cpu {
namespace {

std::atomic<int64_t> chosen_threads{0};

int64_t usable_cpus() {
#if defined(_OPENMP)
  // Unlike this thread's affinity, it is not narrowed by OMP_PROC_BIND.
  return omp_get_num_procs();
#elif defined(__linux__)
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) == 0) return CPU_COUNT(&cpus);
#endif
  return std::max(1U, std::thread::hardware_concurrency());
}

int64_t default_threads() {
  if (const std::string_view own = environment("SLANTILE_NUM_THREADS"); !own.empty()) {
    const int64_t count = parse_integer(own).value_or(0);
    if (count < 1 || count > kMostThreads) {
      fail_value("SLANTILE_NUM_THREADS is '", own, "'; expected a number from 1 to ", kMostThreads);
    }
    return count;
  }
  // OpenMP allows a list, one count for each level, and reports a bad value itself.
  const std::string_view levels = environment("OMP_NUM_THREADS");
  const int64_t outer = parse_integer(levels.substr(0, levels.find(','))).value_or(0);
  if (outer >= 1) return std::min(outer, kMostThreads);
  return std::min({usable_cpus(), cgroup_cpu_quota().value_or(kMostThreads), kMostThreads});
}

using Work = FunctionRef<void(int64_t worker)>;

/// Threads made for one call. Fewer do the work if the system refuses more.
void run_on_new_threads(int64_t workers, Work work) {
  std::vector<std::thread> threads;
  int64_t started = 1;
  try {
    for (; started < workers; ++started) threads.emplace_back(work, started);
  } catch (const std::exception&) {
    for (; started < workers; ++started) work(started);
  }
  work(0);
  for (std::thread& thread : threads) thread.join();
}

#ifdef _OPENMP

/// Whether this process was forked, and has not called exec, before the library was loaded.
bool loaded_in_forked_child() {
  constexpr unsigned kForkedWithoutExec = 0x40;
  std::string status;
  std::getline(std::ifstream("/proc/self/stat"), status, '\0');
  std::istringstream fields(status.substr(status.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < 6; ++field) fields >> skipped;
  unsigned flags = 0;
  fields >> flags;
  return (flags & kForkedWithoutExec) != 0;
}

// In a forked child libgomp waits for ever for the parent's workers.
std::atomic<bool> forked{loaded_in_forked_child()};
[[maybe_unused]] const int fork_watch = pthread_atfork(nullptr, nullptr, [] { forked = true; });

void run_workers(int64_t threads, int64_t workers, Work work) {
  if (forked) return run_on_new_threads(workers, work);
  // All the threads always start, because libgomp ends those that a smaller region leaves out.
  const auto size = static_cast<int>(std::max(workers, threads));
#pragma omp parallel num_threads(size)
  for (int64_t worker = omp_get_thread_num(); worker < workers; worker += omp_get_num_threads()) {
    work(worker);
  }
}

#else

void run_workers(int64_t /*threads*/, int64_t workers, Work work) {
  run_on_new_threads(workers, work);
}

#endif

}  // namespace

int64_t thread_count() {
  if (const int64_t chosen = chosen_threads; chosen > 0) return chosen;
  static const int64_t count = default_threads();
  return count;
}

void set_thread_count(int64_t count) {
  if (count < 1 || count > kMostThreads) {
    fail_value("the thread count is ", count, "; expected 1 to ", kMostThreads);
  }
  chosen_threads = count;
}

void Context::parallel_for(int64_t count, int64_t workers,
                           FunctionRef<void(int64_t, int64_t)> task) const {
  workers = std::clamp<int64_t>(count, 1, workers);
  // Each worker starts at its own number, so a repeated small job finds its data in its own cache.
  alignas(kCacheLine) std::atomic<int64_t> next{workers};
  const auto work = [&next, task, count, workers](int64_t worker) {
    const DefaultFloatMode mode;
    for (int64_t index = worker; index < count;) {
      task(worker, index);
      index = count > workers ? next.fetch_add(1, std::memory_order_relaxed) : count;
    }
  };
  if (workers == 1) return work(0);
  team != nullptr ? team->run(workers, work) : run_workers(threads, workers, work);
}

}  // namespace slantile::cpu
