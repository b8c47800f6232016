// One rank's part in one operator: its turn on the group, the agreement with the other ranks, and
// the local work and messages that the pipelines are made of.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "base/function_ref.hpp"
#include "base/math.hpp"
#include "dist/call_header.hpp"
#include "dist/rounds.hpp"
#include "slantile/dist.hpp"

namespace slantile::dist {

/// Some rows of a matrix whose rows are not blocked.
template <class Byte>
BasicMatrix<Byte> rows_of(const BasicMatrix<Byte>& matrix, Range rows) {
  return matrix.block(rows.begin, 0, rows.size(), matrix.cols);
}

/// A call that is left by an exception is out of step with the other ranks, and the group refuses
/// all later ones. The errors that `agree` and `workspace` throw on every rank are not such.
class Call {
 public:
  Call(Group& group, const Options& options);
  ~Call();

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }

  /// Runs `describe`, which checks this rank's arguments, and returns every rank's terms. If
  /// anything is wrong anywhere, all ranks throw.
  std::span<const Terms> agree(FunctionRef<Terms()> describe);

  /// The checks that the operators share, and the terms that follow from them.
  [[nodiscard]] Terms describe(Collective collective, const ConstMatrix& a,
                               const ConstMatrix& b) const;

  /// How many chunks all ranks cut `rows` into.
  [[nodiscard]] int64_t chunks(int64_t rows) const;

  /// Room for rows x cols elements of `element_bytes`. All ranks ask for the same, and all throw if
  /// one cannot have it.
  std::byte* workspace(int64_t rows, int64_t cols, int64_t element_bytes);

  /// Sets the weights for the `products` calls of `multiply` that follow.
  void prepare(const ConstMatrix& b, int64_t products);

  // Local work, skipped where there is nothing to write.
  void multiply(const ConstMatrix& a, Range rows, const std::optional<ConstVector>& bias,
                const Matrix& out);
  void copy(const ConstMatrix& from, const Matrix& to);
  void add(std::span<const ConstMatrix> parts, const Matrix& out);

  // Messages are whole rows of contiguous matrices in the workspace.
  void send(int peer, const Matrix& rows) { rounds_.send(peer, rows.data, bytes_of(rows)); }
  void receive(int peer, const Matrix& rows) { rounds_.receive(peer, rows.data, bytes_of(rows)); }
  int64_t start(int64_t after = 0) { return rounds_.start(after); }
  void wait(int64_t ticket) { rounds_.wait(ticket); }

  /// Waits for what is still under way. The call has then succeeded.
  void finish();

 private:
  static int64_t bytes_of(const Matrix& rows) { return rows.rows * rows.row_stride; }

  template <class Record>
  void share(std::vector<Record>& records, const Record& own);
  [[noreturn]] void fail_together(const std::optional<Error>& own);
  void settle(FunctionRef<Terms()> describe);

  Group::State& state_;
  std::lock_guard<std::mutex> turn_;
  const Options& options_;
  int rank_;
  int ranks_;
  Device& device_;
  Timeline timeline_;
  Rounds rounds_;
  ConstMatrix b_;
};

}  // namespace slantile::dist
