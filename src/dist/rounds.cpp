#include "dist/rounds.hpp"

#include <algorithm>
#include <system_error>

#include "base/fail.hpp"
#include "base/math.hpp"

namespace slantile::dist {
namespace {

using namespace std::chrono_literals;

// The helper may share a core with the product. Socket buffers cover the time between its visits.
constexpr auto kPollInterval = 1ms;
/// One call may move just one fragment of a message.
constexpr int kCallsPerPoll = 4;

// A wait spins at first, then lets other processes run, and at last sleeps.
constexpr double kSpinSeconds = 200e-6;
constexpr double kYieldSeconds = 2e-3;
constexpr auto kNap = 50us;

}  // namespace

Rounds::~Rounds() {
  if (!helper_.joinable()) return;
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  helper_.join();
}

void Rounds::add(std::vector<Message>& messages, Message message) const {
  const int64_t most = communicator_.largest_message();
  for (int64_t at = 0; at < message.bytes; at += most) {
    messages.push_back({message.peer, message.data + at, smaller(most, message.bytes - at)});
  }
}

int64_t Rounds::start() {
  const Lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (receives_.empty() && sends_.empty()) return std::ssize(rounds_);

  int peer = (receives_.empty() ? sends_ : receives_).front().peer;
  for (const std::vector<Message>* messages : {&receives_, &sends_}) {
    for (const Message& message : *messages) peer = message.peer == peer ? peer : -1;
  }
  const double begin = timeline_.is_traced() ? timeline_.now() : 0;
  communicator_.start(receives_, sends_);
  rounds_.push_back({begin, peer});
  receives_.clear();
  sends_.clear();
  changed_.notify_all();
  return std::ssize(rounds_);
}

void Rounds::wait(int64_t ticket) {
  const bool helper_waits = helper_.joinable() && communicator_.progress() == Progress::own;
  timeline_.run(Activity::wait, [&] {
    Lock lock(mutex_);
    if (helper_waits) changed_.wait(lock, [&] { return finished_ >= ticket || failure_; });
    if (failure_) std::rethrow_exception(failure_);
    while (finished_ < ticket) finish_oldest(lock);
  });
}

void Rounds::keep_moving() {
  // A transport that moves by itself is watched only to learn when each transfer ends.
  const Progress progress = communicator_.progress();
  if (progress == Progress::caller || (progress == Progress::own && !timeline_.is_traced())) return;
  try {
    helper_ = std::thread([this] { help(); });
  } catch (const std::system_error&) {
    // Without it the result is the same, only later.
  }
}

void Rounds::retire_oldest() {
  timeline_.record(Activity::transfer, rounds_[static_cast<size_t>(finished_++)].begin);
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
      std::this_thread::sleep_for(kNap);
    } else if (waited > kSpinSeconds) {
      std::this_thread::yield();
    }
  }
  const int peer = rounds_[static_cast<size_t>(finished_)].peer;
  throw CommunicationError(concat("rank ", communicator_.rank(), " timed out after ", timeout_,
                                  " s, waiting for ",
                                  peer < 0 ? "other ranks" : concat("rank ", peer)));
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

void Rounds::help() {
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
