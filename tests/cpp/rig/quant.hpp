// Quantised operands in guarded memory, and what the quantised operators should give, in scalar
// code that shares nothing with the library.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "rig/operand.hpp"
#include "slantile/quant.hpp"

namespace slantile::rig {

/// The formats that activations can have, on every back end.
inline constexpr std::array kQuantFormats{QuantFormat::int4, QuantFormat::int8, QuantFormat::mxfp4};

inline constexpr std::array kWeightFormats{QuantFormat::int4, QuantFormat::int5, QuantFormat::int6,
                                           QuantFormat::int8, QuantFormat::mxfp4};

/// The weights that only the CPU multiplies.
inline constexpr std::array kWideFormats{QuantFormat::int5, QuantFormat::int6, QuantFormat::int8};

struct Codes {
  QuantFormat format;
  int64_t cols;
  Values bytes;
  Values scales;
};

Codes reference_quantize(const Values& x, QuantFormat format, const QuantizeOptions& options = {});
Values reference_dequantize(const Codes& q);

/// `x` is tokens one above the other, and the result has a row for each. `p2` may be empty.
Values reference_transform(const Values& x, const Values& p1, const Values& p2, DType dtype);

Values reference_quant_matmul(const Codes& x, const Codes& w,
                              const std::optional<Values>& bias = {}, DType out_type = DType::f32);

/// Any bytes, spare nibbles too. Now and then a scale is 0, NaN or at an end of its range.
Codes random_codes(Random& random, QuantFormat format, int64_t rows, int64_t cols);

/// Every byte is `byte`, and every scale stands for 1.
Codes uniform_codes(QuantFormat format, int64_t rows, int64_t cols, uint8_t byte);

Codes rows_of(const Codes& q, std::span<const int64_t> rows);

QuantizeOptions random_options(Random& random, QuantFormat format);

class QuantInput {
 public:
  explicit QuantInput(const Codes& q, Storage storage = Storage::row, Flush flush = Flush::back);

  [[nodiscard]] ConstQuantized view() const { return {format_, cols_, codes_, scales_}; }
  operator ConstQuantized() const { return view(); }

 private:
  QuantFormat format_;
  int64_t cols_;
  Input codes_;
  Input scales_;
};

class QuantOutput {
 public:
  /// Starts as `q`.
  explicit QuantOutput(const Codes& q, Storage storage = Storage::row, Flush flush = Flush::back);
  QuantOutput(QuantFormat format, int64_t rows, int64_t cols, Storage storage = Storage::row,
              Flush flush = Flush::back)
      : QuantOutput(uniform_codes(format, rows, cols, 0x5a), storage, flush) {}

  [[nodiscard]] Quantized view() const { return {format_, cols_, codes_.view(), scales_.view()}; }
  operator Quantized() const { return view(); }

  [[nodiscard]] testing::AssertionResult holds(const Codes& expected) const;

 private:
  QuantFormat format_;
  int64_t cols_;
  Output codes_;
  Output scales_;
};

}  // namespace slantile::rig
