// From rows of values to rows of a Quantized, for `quantize` and `flat_quant`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/math.hpp"
#include "cpu/dispatch.hpp"
#include "runtime/context.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

class Encoder {
 public:
  /// The working memory for `count` values, which start it.
  static int64_t space_bytes(int64_t count) {
    return round_up(round_up(count, kEncodeGroup) * (int64_t{sizeof(float)} + 1), kCacheLine);
  }

  Encoder(const EncodeKernels& kernels, const Quantized& out, const QuantizeOptions& options)
      : kernels_(kernels), out_(out), options_(options) {}

  /// The largest `magnitude_bits` of the `count` values that start `space`.
  [[nodiscard]] uint32_t peak(float* space, int64_t count) const;

  /// Encodes the values that start `space` as `cols` of a row. A row's scale follows from
  /// `row_peak`.
  void encode(float* space, int64_t row, Range cols, uint32_t row_peak) const;

  void encode_row(float* space, int64_t row) const {
    encode(space, row, {0, out_.cols}, has_group_scales(out_.format) ? 0 : peak(space, out_.cols));
  }

 private:
  const EncodeKernels& kernels_;
  const Quantized& out_;
  QuantizeOptions options_;
};

// The arguments have been checked.
void quantize(const Context& context, const ConstMatrix& x, const Quantized& out,
              const QuantizeOptions& options);

}  // namespace slantile::cpu
