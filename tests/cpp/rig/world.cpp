#include "rig/world.hpp"

#include <gtest/gtest.h>

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

namespace slantile::rig {
namespace {

using dist::Group;
using dist::Message;
using dist::Progress;

/// As awkward as a transport may be: a receive's memory is spoilt at once, and bytes move only when
/// the receiver polls for that very round, so a buffer that is read or reused too early gives a
/// wrong result.
class Network {
 public:
  struct Posted {
    Message message;
    std::shared_ptr<int> open;  ///< of its round
  };
  struct Link {
    std::deque<Posted> sends;
    std::deque<Posted> receives;
  };

  std::mutex mutex;
  std::map<std::pair<int, int>, Link> links;  ///< by sender and receiver
  std::atomic<int64_t> polls_by_helpers{0};
};

class ThreadCommunicator final : public dist::Communicator {
 public:
  ThreadCommunicator(Network& network, int rank, int size, Progress progress, int64_t largest)
      : network_(network), rank_(rank), size_(size), progress_(progress), largest_(largest) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] Progress progress() const override { return progress_; }
  [[nodiscard]] int64_t largest_message() const override { return largest_; }

  void start(std::span<const Message> receives, std::span<const Message> sends) override {
    const std::lock_guard lock(network_.mutex);
    const auto open = std::make_shared<int>(static_cast<int>(receives.size() + sends.size()));
    rounds_.push_back(open);
    for (const Message& each : receives) {
      EXPECT_TRUE(each.peer != rank_ && each.bytes > 0 && each.bytes <= largest_);
      std::fill_n(each.data, each.bytes, std::byte{0xff});
      network_.links[{each.peer, rank_}].receives.push_back({each, open});
    }
    for (const Message& each : sends) {
      network_.links[{rank_, each.peer}].sends.push_back({each, open});
    }
  }

  bool finish(double /*seconds*/) override {
    const std::lock_guard lock(network_.mutex);
    if (std::this_thread::get_id() != owner_) ++network_.polls_by_helpers;
    for (int peer = 0; peer < size_; ++peer) {
      while (deliver_one(network_.links[{peer, rank_}])) {
      }
    }
    if (*rounds_.front() > 0) return false;
    rounds_.pop_front();
    return true;
  }

 private:
  bool deliver_one(Network::Link& link) {
    if (link.sends.empty() || link.receives.empty()) return false;
    if (link.receives.front().open != rounds_.front()) return false;
    const Message from = link.sends.front().message;
    const Message to = link.receives.front().message;
    EXPECT_EQ(from.bytes, to.bytes);
    std::copy_n(from.data, std::min(from.bytes, to.bytes), to.data);
    for (auto* queue : {&link.sends, &link.receives}) {
      --*queue->front().open;
      queue->pop_front();
    }
    return true;
  }

  Network& network_;
  int rank_;
  int size_;
  Progress progress_;
  int64_t largest_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::deque<std::shared_ptr<int>> rounds_;
};

}  // namespace

int64_t World::run(const std::function<void(Group&, size_t)>& body) const {
  Network network;
  std::vector<std::thread> threads;
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      Group group(
          std::make_unique<ThreadCommunicator>(network, rank, ranks, progress, largest_message));
      EXPECT_NO_THROW(body(group, static_cast<size_t>(rank)));
    });
  }
  for (std::thread& thread : threads) thread.join();
  return network.polls_by_helpers;
}

}  // namespace slantile::rig
