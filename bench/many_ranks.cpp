// Runs the real tensor-parallel pipelines on 2 to 64 ranks in simulated time, to check the cost
// model of docs/tensor-parallel.md at sizes that one machine cannot time. Products and messages
// only advance each rank's clock; every rank has a full-duplex link of its own.
#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "dist/cpu_device.hpp"
#include "slantile/dist.hpp"

namespace slantile::dist {
namespace {

// A Llama-70B MLP, on one server processor for each rank and 25 Gbit/s Ethernet.
constexpr int64_t kTokens = 2048;
constexpr int64_t kWidth = 8192;
constexpr int64_t kChannels = 28672;
constexpr double kFlopRate = 2e12;
constexpr double kByteRate = 25e9 / 8;
constexpr double kLatency = 20e-6;
constexpr double kPackingRows = 2;  // packing `b` takes as long as multiplying this many rows
constexpr int64_t kRegionBytes = int64_t{1} << 28;

/// Returns address space that stands for an operand or a workspace, and is never touched.
std::byte* region(int index) {
  static auto* const start = static_cast<std::byte*>(mmap(
      nullptr, 4 * kRegionBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return start + index * kRegionBytes;
}

double product_seconds(double m, int64_t k, int64_t n) {
  return 2 * (m + kPackingRows) * static_cast<double>(k * n) / kFlopRate;
}

class ClockDevice final : public Device {
 public:
  explicit ClockDevice(double& clock) : clock_(clock) {}

  void check() const override {}
  [[nodiscard]] int64_t chunks_for(int64_t m, int64_t k, int64_t n) const override {
    return CpuDevice().chunks_for(m, k, n);
  }
  std::byte* workspace(int64_t /*bytes*/) override { return region(3); }
  [[nodiscard]] int64_t capacity() const override { return kRegionBytes; }
  void abandon_workspace() noexcept override {}
  void multiply(const ConstMatrix& a, const ConstMatrix& b, const std::optional<ConstVector>&,
                const Matrix&) override {
    clock_ += product_seconds(static_cast<double>(a.rows), b.rows, b.cols);
  }
  void copy(const ConstMatrix&, const Matrix&) override {}
  void add(std::span<const ConstMatrix>, const std::optional<ConstVector>&,
           const Matrix&) override {}

 private:
  double& clock_;
};

struct Network {
  struct Packet {
    double arrival;
    std::vector<std::byte> bytes;  ///< only call headers are copied, never matrix rows
  };
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::pair<int, int>, std::deque<Packet>> packets;  ///< by sender and receiver
};

class ClockCommunicator final : public Communicator {
 public:
  ClockCommunicator(Network& network, int rank, int size, double& clock)
      : network_(network), rank_(rank), size_(size), clock_(clock) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] Progress progress() const override { return Progress::own; }

  void start(std::span<const Message> receives, std::span<const Message> sends) override {
    const std::lock_guard lock(network_.mutex);
    for (const Message& message : sends) {
      link_free_ = std::max(link_free_, clock_) + static_cast<double>(message.bytes) / kByteRate;
      const bool is_rows = message.data >= region(3) && message.data < region(4);
      network_.packets[{rank_, message.peer}].push_back(
          {link_free_ + kLatency, {message.data, message.data + (is_rows ? 0 : message.bytes)}});
    }
    rounds_.push_back({{receives.begin(), receives.end()}, link_free_});
    network_.changed.notify_all();
  }

  bool finish(double /*seconds*/) override {
    std::unique_lock lock(network_.mutex);
    for (const Message& message : rounds_.front().receives) {
      auto& queue = network_.packets[{message.peer, rank_}];
      network_.changed.wait(lock, [&] { return !queue.empty(); });
      clock_ = std::max(clock_, queue.front().arrival);
      std::copy(queue.front().bytes.begin(), queue.front().bytes.end(), message.data);
      queue.pop_front();
    }
    clock_ = std::max(clock_, rounds_.front().sent);
    rounds_.pop_front();
    return true;
  }

 private:
  struct Round {
    std::vector<Message> receives;
    double sent;
  };

  Network& network_;
  int rank_;
  int size_;
  double& clock_;
  double link_free_ = 0;
  std::deque<Round> rounds_;
};

enum class Kind : uint8_t { all_gather, reduce_scatter, all_reduce };

double simulate(Kind kind, int ranks) {
  const auto matrix = [](int index, int64_t rows, int64_t cols) {
    return Matrix::row_major(region(index), DType::bf16, rows, cols);
  };
  const int64_t share = kChannels / ranks;
  Network network;
  std::vector<double> clocks(static_cast<size_t>(ranks));
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      double& clock = clocks[static_cast<size_t>(rank)];
      Group group(std::make_unique<ClockCommunicator>(network, rank, ranks, clock));
      ClockDevice device(clock);
      const Options options{.device = &device};
      const Matrix hidden = matrix(0, kTokens, share);
      const Matrix up = matrix(1, kWidth, share);
      const Matrix own_tokens = matrix(2, kTokens / ranks, kWidth);
      if (kind == Kind::all_gather) {
        all_gather_matmul(own_tokens, up, hidden, group, options);
      } else if (kind == Kind::reduce_scatter) {
        matmul_reduce_scatter(hidden, up.transposed(), own_tokens, group, {options});
      } else {
        matmul_all_reduce(hidden, up.transposed(), matrix(2, kTokens, kWidth), group, {options});
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return *std::max_element(clocks.begin(), clocks.end());
}

void report(const char* name, Kind kind, double bytes_per_element) {
  constexpr double kChunks = 16;
  for (const int ranks : {2, 8, 16, 32, 64}) {
    const double product = product_seconds(kTokens, kWidth, kChannels / ranks);
    const double link = (1 - 1.0 / ranks) * kTokens * kWidth * bytes_per_element / kByteRate;
    const double chunked = product * (1 + kPackingRows * kChunks / kTokens);
    const double model = std::max(chunked, link) + std::min(chunked, link) / kChunks;
    const double fused = simulate(kind, ranks);
    std::printf("%-15s %5d %9.1f %9.1f %9.1f %9.1f %6.0f%%\n", name, ranks, product * 1e3,
                link * 1e3, model * 1e3, fused * 1e3, 100 * (product + link - fused) / link);
  }
}

}  // namespace
}  // namespace slantile::dist

int main() {
  using namespace slantile::dist;
  std::puts("operator        ranks matmul ms   link ms  model ms  fused ms  hidden");
  report("all-gather", Kind::all_gather, 2);
  report("reduce-scatter", Kind::reduce_scatter, 4);
  report("all-reduce", Kind::all_reduce, 4 + 2);
}
