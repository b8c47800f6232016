// The kernels that an instruction set provides for products of quantised operands.
//
// These kernels count K in words. A word is eight values, whose even elements and odd elements each
// make one step of a four-byte dot product. A group is four words. Integer sums are exact, so their
// order is free. With a scale for each group, an output is one chain of f32 FMAs from +0,
// in order of the groups: acc = fma(the group's exact sum, scale of a * scale of b, acc).
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/inline.hpp"
#include "cpu/gemm/kernels.hpp"
#include "cpu/quantize/kernels.hpp"
#include "slantile/formats.hpp"

namespace slantile::cpu {

inline constexpr int kWordShift = 3;
inline constexpr int64_t kWordValues = 1 << kWordShift;
inline constexpr int64_t kWordBytes = 4;
inline constexpr int64_t kGroupWords = kMxBlock / kWordValues;  ///< every depth is a multiple of it
inline constexpr int64_t kGroupSteps = 2 * kGroupWords;
inline constexpr int64_t kKcWords = 64;  ///< words of K packed at a time
inline constexpr int64_t kGroupsPerKc = kKcWords / kGroupWords;

/// Four bytes of each row of a strip of weights. A group of codes of b bits takes b such lines.
inline constexpr int64_t kStripLineBytes = kBlockWidth * kWordBytes;

/// The bytes that `words` of a strip take. They are whole groups.
SLANTILE_LOCAL int64_t strip_bytes(int bits, int64_t words) {
  return words * bits * (kStripLineBytes / kGroupWords);
}

/// One row of packed `a`, for one block of K.
struct PackedIntRow {
  int32_t values[2][kKcWords];  ///< signed bytes: the even elements of each word, then the odd
  int32_t compensation[kGroupsPerKc];  ///< for each chain, what cancels the zero point of `b`
  union {
    float scales[kGroupsPerKc];                 ///< only for formats with a scale for each group
    int32_t second_compensation[kGroupsPerKc];  ///< only where a group is split in two chains
  };
};

/// A panel of packed `b` is unsigned bytes [word][even, odd][nr][4]. Group scales follow at
/// nr * kPanelScalesOffset, as f32 [group][nr].
inline constexpr int64_t kPanelScalesOffset = kKcWords * kWordValues;
inline constexpr int64_t kIntColBytes = kPanelScalesOffset + kGroupsPerKc * 4;

/// Weights in strips of kBlockWidth columns, as PackedQuantizedView describes.
struct Strips {
  const std::byte* codes;
  int64_t code_stride;  ///< from one strip to the next
  const std::byte* scales;
  int64_t scale_stride;
};

/// The kernels for one format of activations with one format of weights.
struct IntKernels {
  /// Reads a whole block of contiguous codes and scales.
  void (*pack_a)(const std::byte* codes, const std::byte* scales, PackedIntRow& to);
  /// Packs one strip, to the columns from `col` on.
  void (*pack_b)(const Strips& from, int64_t depth, int64_t col, std::byte* to);
  void (*ukernel)(const MicrokernelArgs& args);
  /// Takes only the shape of `args.b`.
  void (*gemv)(const GemvArgs& args, const Strips& b);
};

struct QuantKernels {
  KernelShape shape;
  EncodeKernels encode;  ///< empty in a set that adds only products to a narrower one
  /// By the formats of the activations and of the weights. Pairs that cannot multiply are empty.
  IntKernels by_formats[kFormatCount][kFormatCount];
  /// Multiplies bytes of `one` in registers, up to 2^13 `rounds`. Returns the sum of the products.
  double (*count_products)(int64_t rounds, int32_t one);
};

}  // namespace slantile::cpu
