// What one instruction set provides for the quantised operators.
//
// Products of codes count K in words. A word is eight values: four bytes of 4-bit codes, whose low
// nibbles and high nibbles each make one step of a four-byte dot product. Integer sums are exact,
// so their order is free. With MXFP4, an output is one chain of f32 FMAs from +0, in order of the
// blocks: total = fma(the block's exact sum, scale of a * scale of b, total).
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/gemm/kernels.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

// --- From values to codes.

/// The encoders take values in multiples of this.
inline constexpr int64_t kEncodeGroup = 64;

/// out[rows][cols] = a[rows][depth] @ b[depth][cols], each element one chain of FMAs from +0 in
/// order of k, as `matmul` has it. Strides count elements; rows of `b` are whole vectors.
struct FactorProduct {
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_stride;
  float* out;  ///< if dense, with a vector to spare after it
  int64_t out_stride;
  int64_t rows;
  int64_t cols;
  int64_t depth;
  DType precision;  ///< to which `out` is rounded; the operands came from that type
  bool pads_out;    ///< whether rows of `out` are written to whole vectors, as rounding needs
};

struct EncodeKernels {
  int64_t panel_cols;  ///< of the register tile of `multiply`
  void (*multiply)(const FactorProduct& product);
  /// The product of one row and depth 1, to whole vectors.
  void (*scale)(float factor, const float* values, int64_t count, float* out);
  uint32_t (*peak)(const float* values, int64_t count);
  void (*encode_int)(const float* values, int64_t count, QuantFormat format, float scale,
                     std::byte* codes);
  void (*encode_mx)(const float* values, int64_t count, int32_t offset, std::byte* codes,
                    std::byte* scales);
};

// --- Products of codes.

inline constexpr int64_t kWordValues = 8;
inline constexpr int64_t kWordBytes = 4;
inline constexpr int64_t kMxWords = kMxBlock / kWordValues;  ///< every depth is a multiple of this
inline constexpr int64_t kCodeBlock = 64;                    ///< words of K packed at a time
inline constexpr int64_t kMxPerBlock = kCodeBlock / kMxWords;

/// One row of packed `a`, for one block of K.
struct CodeRow {
  int32_t values[2][kCodeBlock];  ///< signed bytes: the even elements of each word, then the odd
  int32_t starts[kMxPerBlock];    ///< for each group of words, what cancels the bias of `b`
  float scales[kMxPerBlock];      ///< MXFP4 only
};

/// A panel of packed `b`, P columns wide, is unsigned bytes [word][even, odd][P][4], followed at
/// P * kCodeColScales by MXFP4's f32 scales [block][P].
inline constexpr int64_t kCodeColScales = kCodeBlock * kWordValues;
inline constexpr int64_t kCodeColBytes = kCodeColScales + kMxPerBlock * 4;

/// Weights in strips of kBlockWidth columns, as PackedQuantizedView describes.
struct Strips {
  const std::byte* codes;
  int64_t code_stride;  ///< from one strip to the next
  const std::byte* scales;
  int64_t scale_stride;
};

/// out = fma(row scale * column scale, sums, bias) for integer sums, else sums + bias.
struct CodeEpilogue {
  const std::byte* sums;  ///< readable to whole vectors, as `col_scales` and `bias` are
  int64_t sums_stride;
  ConstMatrix row_scales;
  const float* col_scales;
  const float* bias;
  Matrix out;
};

/// For one format of `a`.
struct CodeKernels {
  /// Reads a whole block of contiguous codes and scales.
  void (*pack_a)(const std::byte* codes, const std::byte* scales, CodeRow& to);
  /// One strip, to the columns from `col` on.
  void (*pack_b)(const Strips& from, int64_t depth, int64_t col, std::byte* to);
  void (*multiply)(const BlockProduct& product);
  /// Takes only the shape of `product.b`.
  void (*stream)(const StreamProduct& product, const Strips& b);
  void (*finish)(const CodeEpilogue& epilogue);
};

struct QuantKernels {
  EncodeKernels encode;  ///< empty in a set that adds only products to a narrower one
  int64_t tile_rows;
  int64_t panel_cols;
  int64_t stream_rows;
  CodeKernels by_format[3];
  /// Multiplies bytes of `one` in registers, up to 2^13 `rounds`. Returns the sum of the products.
  double (*count_products)(int64_t rounds, int32_t one);
  double speedup = 1;  ///< the rate of products, against that of vectors
};

}  // namespace slantile::cpu
