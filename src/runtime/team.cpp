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

  void serve() {
    const auto has_news = [&] { return state_.load(std::memory_order_relaxed) != State::idle; };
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

void Team::run(int64_t workers, Work work) {
  const auto others = static_cast<size_t>(workers - 1);
  for (size_t i = 0; i < others; ++i) workers_[i]->offer(work);
  work(0);
  for (size_t i = 0; i < others; ++i) workers_[i]->take_back();
  for (size_t i = 0; i < others; ++i) workers_[i]->wait();
}

}  // namespace slantile::cpu
