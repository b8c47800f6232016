// The kernels of the quantised operators. Their arguments have been checked.
#pragma once

#include "cuda/gemm/batch.hpp"

namespace slantile::cuda {

/// Whether the kernels can read and write codes of this width.
constexpr bool has_code_width(QuantFormat format) { return 8 % traits_of(format).bits == 0; }

/// Whether `quantize_rows` and `transform_and_quantize` can write this format.
constexpr bool has_encoder(QuantFormat format) {
  return format == QuantFormat::mxfp4 ||
         (has_code_width(format) && !has_codebook(format) && !has_group_scales(format));
}

void quantize_rows(const Device& device, const ConstMatrix& x, const Quantized& out,
                   const QuantizeOptions& options);
void dequantize_rows(const Device& device, const ConstQuantized& q, const Matrix& out);

/// 16-bit tokens that lie `stride` bytes apart, one for each row of the output.
struct FlatTokens {
  ConstMatrix first;
  int64_t stride;
};

void transform_and_quantize(const Device& device, const FlatTokens& x, const ConstMatrix& p1,
                            const ConstMatrix& p2, const Quantized& out,
                            const QuantizeOptions& options);

/// Codes or scales, whose rows come in strips of 16.
struct CodeArray {
  const std::byte* data;
  int64_t strip_stride;
  int64_t row_stride;
  int64_t step;  ///< along a row

  [[nodiscard]] constexpr const std::byte* row_at(int64_t row) const {
    return data + ((row >> 4) * strip_stride + (row & 15) * row_stride);
  }
};

/// Quantised rows, plain or packed.
struct QuantRows {
  int64_t rows;
  int64_t cols;
  CodeArray codes;
  int64_t word_stride;  ///< between the bytes of a row that are four apart
  CodeArray scales;
  bool is_packed;
};

struct FormatPair {
  QuantFormat x;
  QuantFormat w;
};

/// The pairs of formats for which the kernels of `quant_matmul` are compiled.
inline constexpr FormatPair kQuantKernelFormats[] = {{QuantFormat::int4, QuantFormat::int4},
                                                     {QuantFormat::int8, QuantFormat::int4},
                                                     {QuantFormat::mxfp4, QuantFormat::mxfp4}};

/// All kernels go through K in steps of this many values.
inline constexpr int kQuantStepDepth = 128;

/// Unpacked codes multiply to at most 2^14, so a sum over this many steps fits in 32 bits.
inline constexpr int64_t kLongestChain = 1023;

// The two tiles of outputs that a block of the GEMV kernel can compute, and the block's threads.
inline constexpr int kQuantGemvRows = 16;
inline constexpr int kTallQuantGemvRows = 64;
inline constexpr int kQuantGemvCols = 32;
inline constexpr int kQuantGemvThreads = 256;

/// Each warp of that kernel takes one segment of K.
inline constexpr int kQuantSegments = kQuantGemvThreads / 32;

/// The shape of the tiled kernel. Group scales need a second set of accumulators, so a warp then
/// takes half as many columns.
constexpr TileShape quant_tile_shape(QuantFormat x) {
  return has_group_scales(x) ? TileShape{128, 128, 64, 32, 2, 1}
                             : TileShape{128, 128, 64, 64, 4, 2};
}

/// `formats` is one of kQuantKernelFormats, and `plan` has been checked.
void launch_quant_matmul(const Device& device, const Plan& plan, FormatPair formats,
                         const QuantRows& x, const QuantRows& w, const Matrix& out,
                         const ConstVector& bias);

}  // namespace slantile::cuda
