#include "runtime/team.hpp"

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>
#include <utility>

#include "base/math.hpp"

namespace slantile::cpu {
namespace {

/// Waits for up to `patience` until `is_ready()`, and returns whether it became so.
template <class IsReady>
bool spin_until(std::chrono::nanoseconds patience, const IsReady& is_ready) {
  constexpr int kSpinsBetweenYields = 256;
  using Clock = std::chrono::steady_clock;
  for (Clock::time_point start{};;) {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      if (is_ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("isb");
#endif
    }
    if (start == Clock::time_point{}) start = Clock::now();
    if (Clock::now() - start > patience) return false;
    // The thread that is awaited may need this core.
    std::this_thread::yield();
  }
}

}  // namespace

class alignas(kCacheLine) Team::Worker {
 public:
  explicit Worker(int64_t number) : number_(number) {
    try {
      thread_ = std::thread([this] { serve(); });
    } catch (const std::system_error&) {
      // The caller then takes back every offer.
      return;
    }
  }
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    post(State::dismissed);
    if (thread_.joinable()) thread_.join();
  }

  void offer(const Work& work) {
    work_ = &work;
    post(State::offered);
  }

  void suggest(const Streams& streams, int32_t bytes) {
    for (size_t i = 0; i < streams.size(); ++i)
      streams_[i].store(reinterpret_cast<uintptr_t>(streams[i]), std::memory_order_relaxed);
    suggested_bytes_.store(bytes, std::memory_order_release);
  }

  /// Does the offered part on the calling thread, unless the worker has started it.
  void take_back() {
    if (state_.load(std::memory_order_relaxed) == State::offered &&
        change(State::offered, State::idle)) {
      (*work_)(number_);
    }
  }

  void wait() const {
    spin_until(std::chrono::nanoseconds::max(),
               [&] { return state_.load(std::memory_order_acquire) != State::running; });
  }

 private:
  enum class State : int32_t { idle, asleep, offered, running, dismissed };

  bool change(State from, State to) { return state_.compare_exchange_strong(from, to); }

  void post(State state) {
    if (state_.exchange(state) == State::asleep) state_.notify_one();
  }

  [[nodiscard]] bool is_idle() const {
    return state_.load(std::memory_order_relaxed) == State::idle;
  }

  void prefetch_while_idle() {
    const int64_t bytes = suggested_bytes_.exchange(0, std::memory_order_relaxed);
    for (int64_t at = 0; at < bytes && is_idle(); at += kCacheLine) {
      for (const std::atomic<uintptr_t>& stream : streams_) {
        const uintptr_t line = stream.load(std::memory_order_relaxed) + static_cast<uintptr_t>(at);
        __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);  // NOLINT(performance-*)
      }
    }
  }

  void serve() {
    const auto has_news = [&] {
      if (suggested_bytes_.load(std::memory_order_acquire) != 0) prefetch_while_idle();
      return !is_idle();
    };
    while (state_.load(std::memory_order_acquire) != State::dismissed) {
      if (!spin_until(std::chrono::milliseconds(1), has_news)) {
        if (change(State::idle, State::asleep)) state_.wait(State::asleep);
      } else if (change(State::offered, State::running)) {
        (*work_)(number_);
        state_.store(State::idle, std::memory_order_release);
      }
    }
  }

  std::atomic<State> state_{State::idle};
  std::atomic<int32_t> suggested_bytes_{0};
  std::array<std::atomic<uintptr_t>, Streams{}.size()> streams_{};
  const Work* work_ = nullptr;
  int64_t number_;
  std::thread thread_;
};

Team::Team() : process_(getpid()) {}

Team::~Team() { forget_parents_threads(); }

/// A forked child has none of its parent's threads, and would wait for ever to join them.
void Team::forget_parents_threads() {
  if (std::exchange(process_, getpid()) == getpid()) return;
  for (std::unique_ptr<Worker>& worker : workers_) static_cast<void>(worker.release());
  workers_.clear();
}

void Team::reserve(int64_t threads) {
  forget_parents_threads();
  while (std::ssize(workers_) < threads - 1) {
    workers_.push_back(std::make_unique<Worker>(std::ssize(workers_) + 1));
  }
}

void Team::suggest(int64_t worker, const Streams& streams, int32_t bytes) {
  workers_[static_cast<size_t>(worker - 1)]->suggest(streams, bytes);
}

void Team::run(int64_t workers, Work work) {
  const auto others = static_cast<size_t>(workers - 1);
  for (size_t i = 0; i < others; ++i) workers_[i]->offer(work);
  work(0);
  for (size_t i = 0; i < others; ++i) workers_[i]->take_back();
  for (size_t i = 0; i < others; ++i) workers_[i]->wait();
}

}  // namespace slantile::cpu
