// What the tensor-parallel operators need of a transport: it moves bytes, and nothing else.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "slantile/error.hpp"

#pragma GCC visibility push(default)
namespace slantile::dist {

/// A rank died, stalled or could not be reached. The group cannot be used again, and the call's
/// outputs may be partly written.
class CommunicationError : public Error {
 public:
  explicit CommunicationError(const std::string& message) : Error(Kind::device, message) {}
};

struct Message {
  int peer = 0;               ///< never this rank
  std::byte* data = nullptr;  ///< the library's own memory, which outlives a failed round
  int64_t bytes = 0;          ///< never 0
};

/// What keeps messages moving while the caller multiplies.
enum class Progress : uint8_t {
  own,     ///< the transport itself; `finish` may then run while another thread is in `start`
  polled,  ///< calls to `finish`, which a helper thread makes, never during another call
  caller,  ///< calls to `finish`, from the calling thread alone; little overlaps
};

/// Messages travel in rounds. What one rank sends in a round, its peer receives in the matching
/// round, in the same order and with the same sizes. A rank skips rounds in which it has no part.
class Communicator {
 public:
  Communicator() = default;
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual Progress progress() const = 0;

  /// Longer messages are cut up before they reach `start`. The same on every rank.
  [[nodiscard]] virtual int64_t largest_message() const { return int64_t{1} << 30; }

  /// Begins a round, without waiting for it. Throws CommunicationError, as `finish` does.
  virtual void start(std::span<const Message> receives, std::span<const Message> sends) = 0;

  /// Retires the oldest round if it is complete. May wait for up to `seconds`, or return at once.
  virtual bool finish(double seconds) = 0;
};

}  // namespace slantile::dist
#pragma GCC visibility pop
