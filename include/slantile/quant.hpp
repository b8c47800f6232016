// The quantised linear layer: quantisation, FlatQuant's transform, and the product of quantised
// rows. formats.hpp describes the formats.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "slantile/formats.hpp"
#include "slantile/plan.hpp"
#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

/// The most rows that `p1` or `p2` may have.
inline constexpr int64_t kLargestFactor = 256;

/// A view of quantised rows. Both arrays may have any strides.
template <class Byte>
struct BasicQuantized {
  using Data = detail::VoidLike<Byte>*;

  QuantFormat format = QuantFormat::int4;
  int64_t cols = 0;          ///< values in a row
  BasicMatrix<Byte> codes;   ///< [rows, code_cols] of code_dtype
  BasicMatrix<Byte> scales;  ///< [rows, scale_cols] of scale_dtype

  static BasicQuantized contiguous(Data codes, Data scales, QuantFormat format, int64_t rows,
                                   int64_t cols) {
    using Array = BasicMatrix<Byte>;
    return {format, cols,
            Array::row_major(codes, code_dtype(format), rows, code_cols(format, cols)),
            Array::row_major(scales, scale_dtype(format), rows, scale_cols(format, cols))};
  }

  [[nodiscard]] int64_t rows() const { return codes.rows; }

  operator BasicQuantized<const std::byte>() const { return {format, cols, codes, scales}; }
};

using Quantized = BasicQuantized<std::byte>;
using ConstQuantized = BasicQuantized<const std::byte>;

struct QuantizeOptions {
  /// For formats with one scale in a row: the share of the row's largest magnitude that the largest
  /// code stands for, in (0, 1].
  float clip_ratio = 1;
  /// For formats with group scales: with 0, they follow the OCP Microscaling rule. From 6 to 12,
  /// each is the smallest that brings its group within dst_max.
  float dst_max = 0;
};

/// Quantises the rows of `x` [T, H] to the format of `out`.
void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options = {});

/// Writes the values that `q` stands for to `out`, f32 [T, H]. With `rows`, which are T integers,
/// row i of `out` is row rows[i] of `q`.
void dequantize(const ConstQuantized& q, const Matrix& out,
                const std::optional<ConstVector>& rows = {});

/// How `flat_quant` goes through its tokens. No strategy changes a bit of the result.
enum class FlatStrategy : uint8_t {
  scalar,    ///< `p1` is 1 x 1: tokens are the rows of one product
  batched,   ///< small factors: several tokens in each pass
  resident,  ///< a token at a time, with everything in cache
  split,     ///< a token at a time in strips of columns, which threads may share out
};

std::string_view name_of(FlatStrategy strategy);
FlatStrategy parse_flat_strategy(std::string_view name);

struct FlatQuantOptions {
  float clip_ratio = 1;                  ///< as in QuantizeOptions
  float dst_max = 0;                     ///< as in QuantizeOptions
  std::optional<FlatStrategy> strategy;  ///< instead of the planner's choice
};

/// Quantises p1 @ round(x[i] @ p2), flattened, to row i of `out` [T, M * N].
///
/// `x` is a batch of T matrices [M, N], `p1` is [M, M] and `p2` is [N, N], all of one type, to
/// which the inner product is rounded. A `p2` of shape [0, 0], such as `{}`, skips that product.
void flat_quant(const ConstBatch& x, const ConstMatrix& p1, const ConstMatrix& p2,
                const Quantized& out, const FlatQuantOptions& options = {});

struct FlatProblem {
  int64_t tokens = 0;
  int64_t m = 1;
  int64_t n = 1;
  bool has_p2 = true;
  std::optional<FlatStrategy> strategy;
};

struct FlatPlan {
  FlatStrategy strategy = FlatStrategy::resident;
  int64_t tokens_per_pass = 1;
  int64_t strip_cols = 0;  ///< columns that go through both products together
  int64_t threads_per_token = 1;
  int64_t threads = 1;
  int64_t scratch_bytes = 0;  ///< for each thread

  bool operator==(const FlatPlan&) const = default;
};

std::string to_string(const FlatPlan& plan);

/// The plan that `flat_quant` would run.
FlatPlan flat_plan(const FlatProblem& problem);

/// A view of weights [rows, cols] in strips of 16 rows, which every kernel reads sequentially. The
/// bytes are the same on every processor, and padding is zeros:
///   codes   [ceil(rows / 16), bits * ceil(cols / 32), 16, 4]
///   scales  [ceil(rows / 16), scale_cols, 16] of scale_dtype
/// Each 32 columns take `bits` lines of 16 x 4 bytes. Byte [row, j] of those lines, in order, makes
/// a little-endian integer. It holds the row's codes 2j, 2j + 1, 2j + 8, 2j + 9, and so on to
/// 2j + 25, from its low bits up. For 4-bit codes, that is four plain bytes of each row in turn.
struct PackedQuantizedView {
  QuantFormat format = QuantFormat::int4;
  int64_t rows = 0;
  int64_t cols = 0;
  const std::byte* codes = nullptr;
  const std::byte* scales = nullptr;
};

int64_t packed_code_bytes(QuantFormat format, int64_t rows, int64_t cols);
/// The same for any format of 4 bits, and for no other.
inline int64_t packed_code_bytes(int64_t rows, int64_t cols) {
  return packed_code_bytes(QuantFormat::int4, rows, cols);
}
int64_t packed_scale_bytes(QuantFormat format, int64_t rows, int64_t cols);

/// Packs weights into the caller's memory, and returns a view of it.
PackedQuantizedView pack_into(const ConstQuantized& w, void* codes, void* scales);

/// Packed weights in memory of their own, which copies share.
class PackedQuantized {
 public:
  explicit PackedQuantized(const ConstQuantized& w);

  [[nodiscard]] const PackedQuantizedView& view() const { return view_; }
  operator PackedQuantizedView() const { return view_; }

 private:
  std::shared_ptr<std::byte> storage_;
  PackedQuantizedView view_;
};

inline PackedQuantized pack(const ConstQuantized& w) { return PackedQuantized(w); }

/// `dequantize` for packed weights. With `rows`, it is an embedding lookup.
void dequantize(const PackedQuantizedView& q, const Matrix& out,
                const std::optional<ConstVector>& rows = {});

/// The largest H for which every sum of products of codes fits in 32 bits. With group scales a sum
/// ends with its group, so only the general limit on sizes remains.
constexpr int64_t longest_quant_row(QuantFormat x, QuantFormat w = QuantFormat::int4) {
  if (has_group_scales(x)) return int64_t{1} << 48;
  return INT32_MAX / (largest_magnitude(x) * largest_magnitude(w));
}

struct QuantMatmulOptions {
  std::optional<ConstVector> bias;  ///< [O], of any operand type
  std::optional<Plan> plan;         ///< instead of the tuned or modelled one
};

/// out [T, O] = dequantize(x) [T, H] @ dequantize(w) [O, H] ^T + bias, for the pairs of formats
/// that `can_multiply`. `out` is bf16, f16 or f32.
///
/// With one scale in a row, an output is fma(x's scale * w's scale, the exact integer sum, bias).
/// With group scales, each group's exact sum joins one chain of f32 FMAs in the same way, in order,
/// and the bias is added last.
void quant_matmul(const ConstQuantized& x, const ConstQuantized& w, const Matrix& out,
                  const QuantMatmulOptions& options = {});
void quant_matmul(const ConstQuantized& x, const PackedQuantizedView& w, const Matrix& out,
                  const QuantMatmulOptions& options = {});

struct GroupedQuantOptions {
  /// T integers. Row i of the product then takes row rows[i] of `x`, which may have any height. So
  /// a token is quantised once, however many experts it goes to.
  std::optional<ConstVector> rows;
  bool zero_invalid = false;  ///< whether to write zeros to the rows past the last group
  std::optional<Plan> plan;   ///< instead of the tuned or modelled one
};

/// Multiplies the next group_sizes[g] rows of `x` [T, H] by w[g] [O, H] ^T, for each g, into the
/// same rows of `out` [T, O]. Each row has the bits that `quant_matmul` gives it. All the weights
/// have one format and one shape, and those of an empty group are not read. It runs on the CPU.
void grouped_quant_matmul(const ConstQuantized& x, std::span<const ConstQuantized> w,
                          const ConstVector& group_sizes, const Matrix& out,
                          const GroupedQuantOptions& options = {});
void grouped_quant_matmul(const ConstQuantized& x, std::span<const PackedQuantizedView> w,
                          const ConstVector& group_sizes, const Matrix& out,
                          const GroupedQuantOptions& options = {});

}  // namespace slantile
#pragma GCC visibility pop
