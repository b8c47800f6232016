// The kernels of the quantised operators. Their arguments have been checked.
#pragma once

#include "cuda/runtime/device.hpp"

namespace slantile::cuda {

void quantize_rows(const Device& device, const ConstMatrix& x, const Quantized& out,
                   const QuantizeOptions& options);
void dequantize_rows(const Device& device, const ConstQuantized& q, const Matrix& out);

/// For 16-bit tokens that lie `token_stride` apart, one for each row of `out`.
void transform_and_quantize(const Device& device, const ConstMatrix& first_token,
                            int64_t token_stride, const ConstMatrix& p1, const ConstMatrix& p2,
                            const Quantized& out, const QuantizeOptions& options);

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
struct Codes {
  int64_t rows;
  int64_t cols;
  CodeArray codes;
  int64_t word_stride;  ///< between the bytes of a row that are four apart
  CodeArray scales;
  bool is_packed;
};

void multiply_codes(const Device& device, QuantFormat x_format, const Codes& x, const Codes& w,
                    const Matrix& out, const ConstVector& bias);

}  // namespace slantile::cuda
