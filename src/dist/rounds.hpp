// The message queue of one call. A round is a set of sends and receives that start together. Rounds
// start and complete in order, and a ticket is the number of rounds started so far. Transports such
// as MPI move data only while they are being called, so a progress thread polls them while the
// caller multiplies.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "dist/timeline.hpp"
#include "slantile/communicator.hpp"

namespace slantile::dist {

class Rounds {
 public:
  Rounds(Communicator& communicator, Timeline& timeline, double timeout)
      : communicator_(communicator), timeline_(timeline), timeout_(timeout) {}
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  ~Rounds();

  /// Adds a message to the next round, unless it is empty.
  void send(int peer, std::byte* data, int64_t bytes) { add(next_.sends, {peer, data, bytes}); }
  void receive(int peer, std::byte* data, int64_t bytes) {
    add(next_.receives, {peer, data, bytes});
  }

  /// Starts the next round, and returns a ticket that covers it and all earlier rounds. A polled
  /// transport receives the round only after ticket `after` is complete.
  int64_t start(int64_t after = 0);

  /// Throws CommunicationError if a round takes longer than the timeout.
  void wait(int64_t ticket);

  /// Whether an earlier wait or poll has seen these rounds complete.
  [[nodiscard]] bool is_complete(int64_t ticket) {
    const Lock lock(mutex_);
    return finished_ >= ticket;
  }

  /// Starts the progress thread, if the transport needs one and allows it.
  void start_progress_thread();

 private:
  struct Round {
    std::vector<Message> receives;
    std::vector<Message> sends;
    int64_t after = 0;
    double begin = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  void add(std::vector<Message>& messages, Message message) const;
  [[nodiscard]] bool pending() const { return !unfinished_.empty(); }
  [[nodiscard]] int64_t started() const { return finished_ + std::ssize(unfinished_); }
  void submit_ready_rounds();
  void retire_oldest();
  void finish_oldest(Lock& lock);
  void poll(Lock& lock);
  void run_progress_thread();

  Communicator& communicator_;
  Timeline& timeline_;
  double timeout_;
  Round next_;
  std::thread progress_thread_;

  std::mutex mutex_;  ///< guards the members below, and calls of a polled communicator
  std::condition_variable changed_;
  std::deque<Round> unfinished_;
  int64_t submitted_ = 0;
  int64_t finished_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
};

}  // namespace slantile::dist
