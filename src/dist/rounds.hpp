// The rounds of messages of one call: started in order, waited for with a deadline, and kept moving
// by a helper thread where the transport would otherwise stand still during a product.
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

  /// Starts the next round, and returns a ticket for it and all before it. A polled transport is
  /// handed it only once the round of ticket `after` is complete.
  int64_t start(int64_t after = 0);

  /// Throws CommunicationError if a round takes longer than the timeout.
  void wait(int64_t ticket);

  /// From now on rounds make progress while the caller is busy.
  void keep_moving();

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
  void hand_over();
  void retire_oldest();
  void finish_oldest(Lock& lock);
  void poll(Lock& lock);
  void help();

  Communicator& communicator_;
  Timeline& timeline_;
  double timeout_;
  Round next_;
  std::thread helper_;

  std::mutex mutex_;  ///< guards the rest, and a polled communicator
  std::condition_variable changed_;
  std::deque<Round> unfinished_;
  int64_t handed_over_ = 0;
  int64_t finished_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
};

}  // namespace slantile::dist
