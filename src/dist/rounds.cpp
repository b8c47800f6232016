#include "dist/rounds.hpp"

#include <algorithm>
#include <set>
#include <system_error>
#include <utility>

#include "base/fail.hpp"
#include "base/math.hpp"

namespace slantile::dist {
namespace {

using namespace std::chrono_literals;

// The progress thread may share a core with the product, so it polls seldom. Socket buffers keep
// the link busy between polls.
constexpr auto kPollInterval = 1ms;
/// One call into the transport may move only one fragment of a message, so a poll makes several.
constexpr int kCallsPerPoll = 4;

// A wait spins at first, then lets other processes run, and at last sleeps. Each sleep is a share
// of the time waited so far, so an idle rank costs little and a busy one wakes soon.
constexpr double kSpinSeconds = 200e-6;
constexpr double kYieldSeconds = 2e-3;
constexpr double kSleepShare = 1.0 / 128;
constexpr double kLongestSleep = 2e-3;

std::string peers_of(std::span<const Message> receives, std::span<const Message> sends) {
  std::set<int> peers;
  for (const auto& messages : {receives, sends}) {
    for (const Message& message : messages) peers.insert(message.peer);
  }
  if (peers.size() > 2) return concat("one of ", peers.size(), " other ranks");
  return concat("rank ", *peers.begin(), peers.size() == 2 ? concat(" or ", *peers.rbegin()) : "");
}

}  // namespace

Rounds::~Rounds() {
  if (!progress_thread_.joinable()) return;
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  progress_thread_.join();
}

void Rounds::add(std::vector<Message>& messages, Message message) const {
  const int64_t most = communicator_.largest_message();
  for (int64_t at = 0; at < message.bytes; at += most) {
    messages.push_back({message.peer, message.data + at, smaller(most, message.bytes - at)});
  }
}

int64_t Rounds::start(int64_t after) {
  const Lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (next_.receives.empty() && next_.sends.empty()) return started();
  next_.after = communicator_.progress() == Progress::polled ? after : 0;
  unfinished_.push_back(std::exchange(next_, {}));
  submit_ready_rounds();
  changed_.notify_all();
  return started();
}

void Rounds::submit_ready_rounds() {
  for (; submitted_ < started(); ++submitted_) {
    Round& round = unfinished_[static_cast<size_t>(submitted_ - finished_)];
    if (round.after > finished_) return;
    if (timeline_.is_traced()) round.begin = timeline_.now();
    communicator_.start(round.receives, round.sends);
  }
}

void Rounds::wait(int64_t ticket) {
  const bool thread_waits =
      progress_thread_.joinable() && communicator_.progress() == Progress::own;
  timeline_.run(Activity::wait, [&] {
    Lock lock(mutex_);
    if (thread_waits) changed_.wait(lock, [&] { return finished_ >= ticket || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    while (finished_ < ticket) finish_oldest(lock);
  });
}

void Rounds::start_progress_thread() {
  // A transport that makes its own progress needs the thread only to time transfers for a trace.
  const Progress progress = communicator_.progress();
  if (progress == Progress::caller || (progress == Progress::own && !timeline_.is_traced())) return;
  try {
    progress_thread_ = std::thread([this] { run_progress_thread(); });
  } catch (const std::system_error&) {
    // Without the thread, the call loses its overlap but still gives the same result.
  }
}

void Rounds::retire_oldest() {
  timeline_.record(Activity::transfer, unfinished_.front().begin);
  unfinished_.pop_front();
  ++finished_;
  submit_ready_rounds();
}

void Rounds::finish_oldest(Lock& lock) {
  const bool may_block = communicator_.progress() == Progress::own;
  const double begin = timeline_.now();
  for (double waited = 0; waited < timeout_; waited = timeline_.now() - begin) {
    if (may_block) lock.unlock();
    const bool done = communicator_.finish(timeout_ - waited);
    if (may_block) lock.lock();
    if (done) return retire_oldest();
    if (waited > kYieldSeconds) {
      std::this_thread::sleep_for(
          std::chrono::duration<double>(std::min(waited * kSleepShare, kLongestSleep)));
    } else if (waited > kSpinSeconds) {
      std::this_thread::yield();
    }
  }
  const Round& late = unfinished_.front();
  throw CommunicationError(concat("rank ", communicator_.rank(), " timed out after ", timeout_,
                                  " s, waiting for ", peers_of(late.receives, late.sends)));
}

void Rounds::poll(Lock& lock) {
  for (int idle_calls = 0; pending() && idle_calls < kCallsPerPoll;) {
    if (communicator_.finish(0)) {
      retire_oldest();
    } else {
      ++idle_calls;
    }
  }
  changed_.wait_for(lock, kPollInterval, [&] { return stopping_; });
}

void Rounds::run_progress_thread() {
  Lock lock(mutex_);
  try {
    while (!stopping_) {
      if (!pending()) {
        changed_.wait(lock);
      } else if (communicator_.progress() == Progress::polled) {
        poll(lock);
      } else {
        finish_oldest(lock);
        changed_.notify_all();
      }
    }
  } catch (...) {
    if (!lock.owns_lock()) lock.lock();
    failure_ = std::current_exception();
    changed_.notify_all();
  }
}

}  // namespace slantile::dist
