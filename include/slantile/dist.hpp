// Tensor-parallel products. Rows are cut into chunks, and one chunk travels while the next is
// multiplied. The bits depend neither on the chunks nor on when messages arrive.
//
// Every rank of a group makes the same calls in the same order. A call begins with a small exchange
// of its arguments: if one rank's are bad, or ranks disagree, all throw and the group stays usable.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "slantile/communicator.hpp"
#include "slantile/device.hpp"
#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile::dist {

/// Ranks that work together, and the memory for their messages, which is kept between calls.
/// Calls from several threads take turns.
class Group {
 public:
  explicit Group(std::unique_ptr<Communicator> communicator);
  Group(Group&& other) noexcept;
  Group& operator=(Group&& other) noexcept;
  ~Group();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

 private:
  friend class Call;
  struct State;
  std::unique_ptr<State> state_;
};

enum class Activity : uint8_t { multiply, add, copy, wait, transfer };

std::string_view name_of(Activity activity);

/// In seconds since the call began. A transfer lasts from a round's start until it is complete.
struct Event {
  Activity activity = Activity::multiply;
  double begin = 0;
  double end = 0;
};

inline constexpr double kDefaultTimeout = 300;

struct Options {
  std::optional<ConstVector> bias;
  /// About how many pieces to cut the rows into; 1 overlaps nothing. The default suits the link.
  std::optional<int64_t> chunks;
  double timeout = kDefaultTimeout;     ///< seconds that any one wait for other ranks may last
  std::vector<Event>* trace = nullptr;  ///< if given, what happens is appended to it
  Device* device = nullptr;             ///< where the operands are; the CPU unless given
};

struct GatherOutputs {
  Matrix out;                      ///< [M, n_r]
  std::optional<Matrix> gathered;  ///< [M, K], of the type of `a`: the concatenation itself
};

/// out = concat(a_0, a_1, ...) @ b + bias, where rank r has a [m_r, K], b [K, n_r] and bias [n_r].
void all_gather_matmul(const ConstMatrix& a, const ConstMatrix& b, const GatherOutputs& outputs,
                       Group& group, const Options& options = {});

inline void all_gather_matmul(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out,
                              Group& group, const Options& options = {}) {
  all_gather_matmul(a, b, GatherOutputs{out, std::nullopt}, group, options);
}

/// For a caller that does not know M: `make_outputs` is given it. If that throws, or its outputs
/// are bad, this rank alone fails, after it has done its part for the others. An `out` that exists
/// before the call is passed as `known_out` too, so that all ranks hear if it is bad.
void all_gather_matmul(const ConstMatrix& a, const ConstMatrix& b,
                       const std::function<GatherOutputs(int64_t rows)>& make_outputs, Group& group,
                       const Options& options = {}, const std::optional<Matrix>& known_out = {});

struct ReduceOptions {
  Options common;                 ///< every rank passes the same bias [N]; it is added once
  DType wire_dtype = DType::f32;  ///< each rank's product is rounded to this before the sum
};

/// How many of `rows` go to a rank: as numpy.array_split has it, the first ranks get one more.
constexpr int64_t block_rows(int64_t rows, int rank, int ranks) {
  return rows / ranks + (rank < rows % ranks ? 1 : 0);
}

/// This rank's block of rows of sum(a_r @ b_r) + bias, where rank r has a [M, k_r] and b [k_r, N].
/// The block has `block_rows` rows, or `rows` if ranks choose their own, which must add up to M.
void matmul_reduce_scatter(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out,
                           Group& group, const ReduceOptions& options = {},
                           std::optional<int64_t> rows = {});

/// All of sum(a_r @ b_r) + bias, with the same bits on every rank.
void matmul_all_reduce(const ConstMatrix& a, const ConstMatrix& b, const Matrix& out, Group& group,
                       const ReduceOptions& options = {});

/// Stands in for any of the operators on a rank that cannot even form its arguments. Every rank,
/// this one too, throws an Error that gives the reason.
[[noreturn]] void refuse(Group& group, const Error& reason, double timeout = kDefaultTimeout);

}  // namespace slantile::dist
#pragma GCC visibility pop
