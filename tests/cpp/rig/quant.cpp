#include "rig/quant.hpp"

#include <algorithm>
#include <cmath>

#include "rig/reference.hpp"

namespace slantile::rig {
namespace {

constexpr std::array<double, 8> kE2m1{0, 0.5, 1, 1.5, 2, 3, 4, 6};

/// The bits of the formats whose codes have a byte each, and 0 for the others.
int byte_code_bits(QuantFormat format) {
  return format == QuantFormat::int8   ? 8
         : format == QuantFormat::int6 ? 6
         : format == QuantFormat::int5 ? 5
                                       : 0;
}

Codes zeros(QuantFormat format, int64_t rows, int64_t cols) {
  return {format, cols, Values(rows, byte_code_bits(format) != 0 ? cols : (cols + 1) / 2),
          Values(rows, format == QuantFormat::mxfp4 ? (cols + 31) / 32 : 1)};
}

void put_code(Codes& q, int64_t row, int64_t col, int code) {
  if (byte_code_bits(q.format) != 0) {
    q.bytes(row, col) = static_cast<float>(code & 255);
  } else {
    q.bytes(row, col / 2) += static_cast<float>((code & 15) << (col % 2 * 4));
  }
}

/// The values of the codes, before any scale.
Values unscaled(const Codes& q) {
  Values values(q.bytes.rows, q.cols);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < q.cols; ++col) {
      if (const int codes = 1 << byte_code_bits(q.format); codes > 1) {
        const int code = static_cast<int>(q.bytes(row, col)) % codes;
        values(row, col) = static_cast<float>(code >= codes / 2 ? code - codes : code);
        continue;
      }
      const int code = static_cast<int>(q.bytes(row, col / 2)) >> (col % 2 * 4) & 15;
      const double e2m1 = std::copysign(kE2m1.at(static_cast<size_t>(code % 8)), 7.5 - code);
      values(row, col) =
          static_cast<float>(q.format == QuantFormat::mxfp4 ? e2m1 : code - (code >= 8 ? 16 : 0));
    }
  }
  return values;
}

double scale_at(const Codes& q, int64_t row, int64_t col) {
  if (q.format != QuantFormat::mxfp4) return q.scales(row, 0);
  const auto exponent = static_cast<int>(q.scales(row, col / 32));
  return exponent == 255 ? kNaN : std::ldexp(1.0, exponent - 127);
}

/// NaN unless all are finite.
float largest_magnitude(const Values& values) {
  float largest = 0;
  for (const float value : values.data) {
    if (!std::isfinite(value)) return kNaN;
    largest = std::max(largest, std::abs(value));
  }
  return largest;
}

void quantize_int_row(const Values& x, int64_t row, float clip_ratio, Codes& q) {
  const float qmax = static_cast<float>((1 << (std::max(byte_code_bits(q.format), 4) - 1)) - 1);
  const float scale = largest_magnitude(x.block(row, 0, 1, x.cols)) * clip_ratio / qmax;
  q.scales(row, 0) = scale;
  for (int64_t col = 0; col < x.cols && scale > 0; ++col) {
    const float code = std::clamp(std::rint(x(row, col) / scale), -qmax - 1, qmax);
    put_code(q, row, col, static_cast<int>(code));
  }
}

void quantize_mx_block(const Values& x, int64_t row, int64_t first, double dst_max, Codes& q) {
  const int64_t count = std::min<int64_t>(32, x.cols - first);
  const double largest = largest_magnitude(x.block(row, first, 1, count));
  if (std::isnan(largest)) {
    q.scales(row, first / 32) = 255;
    return;
  }
  int power = largest == 0 ? -127 : std::max(std::ilogb(largest) - (dst_max == 0 ? 2 : 5), -127);
  while (dst_max != 0 && std::ldexp(dst_max, power) < largest) ++power;
  q.scales(row, first / 32) = static_cast<float>(power + 127);
  for (int64_t col = first; col < first + count; ++col) {
    const double magnitude = std::ldexp(double{std::abs(x(row, col))}, -power);
    size_t best = 0;
    for (size_t code = 1; code < kE2m1.size(); ++code) {
      const double gain = std::abs(magnitude - kE2m1[best]) - std::abs(magnitude - kE2m1[code]);
      if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
    }
    put_code(q, row, col, static_cast<int>(best) + (std::signbit(x(row, col)) ? 8 : 0));
  }
}

}  // namespace

Codes reference_quantize(const Values& x, QuantFormat format, const QuantizeOptions& options) {
  Codes q = zeros(format, x.rows, x.cols);
  for (int64_t row = 0; row < x.rows; ++row) {
    if (format != QuantFormat::mxfp4) quantize_int_row(x, row, options.clip_ratio, q);
    for (int64_t col = 0; col < x.cols && format == QuantFormat::mxfp4; col += 32) {
      quantize_mx_block(x, row, col, options.dst_max, q);
    }
  }
  return q;
}

Values reference_dequantize(const Codes& q) {
  Values values = unscaled(q);
  for (int64_t row = 0; row < values.rows; ++row) {
    for (int64_t col = 0; col < q.cols; ++col) {
      values(row, col) = round_to(DType::f32, values(row, col) * scale_at(q, row, col));
    }
  }
  return values;
}

Values reference_transform(const Values& x, const Values& p1, const Values& p2, DType dtype) {
  const Values t = p2.rows == 0 ? x : reference_matmul(x, p2, {.out_type = dtype, .a_type = dtype});
  Values z(x.rows, x.cols);
  for (int64_t top = 0; top < x.rows; top += p1.rows) {
    z.paste(top, 0, reference_matmul(p1, t.block(top, 0, p1.rows, x.cols), {.a_type = dtype}));
  }
  z.rows /= p1.rows;
  z.cols *= p1.rows;
  return z;
}

Values reference_quant_matmul(const Codes& x, const Codes& w, const std::optional<Values>& bias,
                              DType out_type) {
  const Values left = unscaled(x);
  const Values right = unscaled(w);
  Values out(left.rows, right.rows);
  for (int64_t i = 0; i < out.rows; ++i) {
    for (int64_t j = 0; j < out.cols; ++j) {
      const auto exact_sum = [&](int64_t begin, int64_t end) {
        double sum = 0;
        for (int64_t k = begin; k < std::min(end, x.cols); ++k) sum += left(i, k) * right(j, k);
        return static_cast<float>(sum);
      };
      float result = bias ? (*bias)(0, j) : 0;
      if (x.format == QuantFormat::mxfp4) {
        float total = 0;
        for (int64_t k = 0; k < x.cols; k += 32) {
          const float scale = round_to(DType::f32, scale_at(x, i, k) * scale_at(w, j, k) / 4);
          total = std::fma(4 * exact_sum(k, k + 32), scale, total);
        }
        result += total;
      } else {
        result = std::fma(x.scales(i, 0) * w.scales(j, 0), exact_sum(0, x.cols), result);
      }
      out(i, j) = round_to(out_type, result);
    }
  }
  return out;
}

Codes random_codes(Random& random, QuantFormat format, int64_t rows, int64_t cols) {
  Codes q = zeros(format, rows, cols);
  for (float& byte : q.bytes.data) byte = static_cast<float>(random.between(0, 255));
  for (int64_t row = 0; row < rows; ++row) {
    if (format != QuantFormat::mxfp4) {
      const float usual = static_cast<float>(random.between(1, 1 << 24)) * 0x1p-28F;
      q.scales(row, 0) = random.one_in(16) ? random.pick({0.0F, kNaN, 1e-40F, -1e30F}) : usual;
      continue;
    }
    const int64_t low = random.one_in(8) ? random.pick({0, 1, 240, 250}) : 118;
    for (int64_t block = 0; block < q.scales.cols; ++block) {
      q.scales(row, block) = static_cast<float>(random.between(low, low + (low == 118 ? 14 : 5)));
      if (exact_sums && q.scales(row, block) != 255)
        q.scales(row, block) = 126.0F + (row + block) % 2;
      if (!random.one_in(8)) continue;
      const int64_t bytes = std::min<int64_t>(16, q.bytes.cols - block * 16);
      q.bytes.paste(row, block * 16, Values(1, bytes, random.pick({0.0F, 128.0F})));
    }
  }
  return q;
}

Codes uniform_codes(QuantFormat format, int64_t rows, int64_t cols, uint8_t byte) {
  Codes q = zeros(format, rows, cols);
  std::fill(q.bytes.data.begin(), q.bytes.data.end(), byte);
  std::fill(q.scales.data.begin(), q.scales.data.end(), format == QuantFormat::mxfp4 ? 127 : 1);
  return q;
}

Codes rows_of(const Codes& q, std::span<const int64_t> rows) {
  Codes chosen = zeros(q.format, std::ssize(rows), q.cols);
  for (int64_t i = 0; const int64_t row : rows) {
    chosen.bytes.paste(i, 0, q.bytes.block(row, 0, 1, q.bytes.cols));
    chosen.scales.paste(i++, 0, q.scales.block(row, 0, 1, q.scales.cols));
  }
  return chosen;
}

QuantizeOptions random_options(Random& random, QuantFormat format) {
  if (format == QuantFormat::mxfp4)
    return {.dst_max = random.pick({0.0F, 0.0F, 6.0F, 7.25F, 12.0F})};
  return {.clip_ratio = random.pick({1.0F, 1.0F, 0.9F, 0.5F, 1e-3F, 1e-25F})};
}

QuantInput::QuantInput(const Codes& q, Storage storage, Flush flush)
    : format_(q.format),
      cols_(q.cols),
      codes_(q.bytes, code_dtype(q.format), storage, flush),
      scales_(q.scales, scale_dtype(q.format), storage, flush) {}

QuantOutput::QuantOutput(const Codes& q, Storage storage, Flush flush)
    : format_(q.format),
      cols_(q.cols),
      codes_(q.bytes, code_dtype(q.format), storage, flush),
      scales_(q.scales, scale_dtype(q.format), storage, flush) {}

testing::AssertionResult QuantOutput::holds(const Codes& expected) const {
  if (auto same = scales_.holds(expected.scales); !same) return same << ", in the scales";
  return codes_.holds(expected.bytes) << ", in the codes";
}

}  // namespace slantile::rig
