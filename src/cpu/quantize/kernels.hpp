// The kernels that an instruction set provides to turn f32 values into codes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace slantile::cpu {

/// The kernels take values in multiples of this.
inline constexpr int64_t kEncodeGroup = 64;

struct EncodeKernels {
  /// The largest `magnitude_bits` of the values.
  uint32_t (*peak)(const float* values, int64_t count);
  /// Two's complement codes of 4 to 8 `bits`. Those of more than 4 take a byte each.
  void (*encode_int)(const float* values, int64_t count, int bits, float scale, std::byte* codes);
  /// E2M1 codes, and an E8M0 scale for each group. `offset` is the rule's `mx_offset`.
  void (*encode_mx)(const float* values, int64_t count, int32_t offset, std::byte* codes,
                    std::byte* scales);
};

}  // namespace slantile::cpu
