// What an instruction set with native bf16 arithmetic provides. Two values that follow each other
// in K make one 32-bit pair, which is packed, and moved about, as an f32 value is.
//
// Each such set has an order of summation of its own. Both flush denormals, in the operands and in
// the instruction's sums, and both pad K with +0 to whole steps.
//   avx512_bf16  Blocks of 512 values. Each is one chain of FMAs from +0, which takes the odd value
//                of a pair before the even. The block sums are added in order.
//   amx          Steps of 32 values. In each, the even and the odd values make two chains from +0,
//                whose sum joins the total, which starts from +0.
#pragma once

#include "cpu/gemm/int/kernels.hpp"
#include "cpu/gemm/kernels.hpp"

namespace slantile::cpu {

inline constexpr int64_t kPairLanes = 16;
inline constexpr int64_t kPairPanel = 2 * kPairLanes;

/// Depths count pairs, and are whole steps.
struct PairKernels {
  int64_t tile_rows;
  int64_t stream_rows;
  int64_t step;    ///< pairs that one instruction takes
  int64_t pause;   ///< a sum can be stored, and later continued, at multiples of this many pairs
  double speedup;  ///< the rate of products, against that of FMAs

  /// These fill rows to whole vectors with zeros, and complete a last pair with one. `from` is not
  /// blocked. The first pairs its rows, as `b` needs, and the second its columns, as `a` does: at
  /// most 512 of them, unless they are adjacent.
  void (*pair_rows)(const ConstMatrix& from, const Panels& to);
  void (*pair_cols)(const ConstMatrix& from, float* to, int64_t stride);
  void (*multiply)(const BlockProduct& product);
  /// `product.b` is the bf16 matrix itself.
  void (*stream)(const StreamProduct& product);

  /// `precision` is f32.
  void (*multiply_factor)(const FactorProduct& product);
  /// Rounds f32 rows to bf16 and pairs them. Both matrices have this stride, and whole vectors.
  void (*round_rows)(const float* from, int64_t rows, int64_t cols, int64_t stride, float* to);
  /// The product of one row and one pair, to whole vectors.
  void (*scale)(float pair, const float* pairs, int64_t count, float* out);

  /// As CeilingKernels::count_fmas, with `one` a pair.
  double (*count_fmas)(int64_t rounds, float one);
};

}  // namespace slantile::cpu
