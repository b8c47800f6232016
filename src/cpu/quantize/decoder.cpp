#include "cpu/quantize/decoder.hpp"

#include <array>

#include "cpu/gemm/int/strips.hpp"
#include "cpu/quantize/row_loop.hpp"
#include "format/codes.hpp"

namespace slantile::cpu {
namespace {

/// `code_value` of every format and every byte.
constexpr auto kCodeValues = [] {
  std::array<std::array<float, 256>, kFormatCount> values{};
  for (size_t format = 0; format < kFormatCount; ++format) {
    for (uint32_t code = 0; code < 256; ++code) {
      values[format][code] = code_value(static_cast<QuantFormat>(format), code);
    }
  }
  return values;
}();

/// Decodes `cols` of a row, which share `scale` and start at an even column. The views are copies,
/// so that the compiler knows that no store changes them.
void decode(QuantFormat format, const ConstVector codes, Range cols, float scale,
            const Vector out) {
  const std::array<float, 256>& values = kCodeValues[static_cast<size_t>(format)];
  const auto byte_at = [&](int64_t index) { return static_cast<uint32_t>(*codes.at(index)); };
  if (has_byte_codes(format)) {
    for (int64_t col = cols.begin; col < cols.end; ++col) {
      store_unaligned(out.at(col), values[byte_at(col)] * scale);
    }
    return;
  }
  std::array<float, 16> scaled;
  for (size_t code = 0; code < scaled.size(); ++code) scaled[code] = values[code] * scale;
  for (int64_t pair = cols.begin / 2; pair < cols.end / 2; ++pair) {
    const uint32_t byte = byte_at(pair);
    store_unaligned(out.at(2 * pair), scaled[nibble_of(byte, 0)]);
    store_unaligned(out.at(2 * pair + 1), scaled[nibble_of(byte, 1)]);
  }
  if (cols.size() % 2 != 0) {
    store_unaligned(out.at(cols.end - 1), scaled[nibble_of(byte_at(cols.end / 2), 0)]);
  }
}

template <class Rows>
void dequantize_rows(const Context& context, const Rows& q, std::span<const int64_t> rows,
                     const Matrix& out) {
  if (out.empty()) return;
  RowLoop(context, out.rows, out.cols).run([&](int64_t /*worker*/, int64_t row) {
    dequantize_row(q, rows.empty() ? row : rows[static_cast<size_t>(row)],
                   {out.at(row, 0), out.dtype, out.cols, out.col_stride});
  });
}

}  // namespace

void dequantize_row(const ConstQuantized& q, int64_t row, const Vector& out) {
  const ConstVector codes{q.codes.at(row, 0), q.codes.dtype, q.codes.cols, q.codes.col_stride};
  const Range all{0, q.cols};
  if (!has_group_scales(q.format)) {
    return decode(q.format, codes, all, read(F32{}, q.scales.at(row, 0)), out);
  }
  for (int64_t col = 0; col < q.cols; col += kMxBlock) {
    const float scale = e8m0_value(static_cast<uint32_t>(*q.scales.at(row, col / kMxBlock)));
    decode(q.format, codes, all.piece(col, kMxBlock), scale, out);
  }
}

void dequantize_row(const PackedQuantizedView& q, int64_t row, const Vector& out) {
  constexpr int64_t kValues = kKcWords * kWordValues;
  std::array<std::byte, kValues> codes;
  std::array<std::byte, kGroupsPerKc> scales;
  for (int64_t col = 0; col < q.cols; col += kValues) {
    const int64_t count = smaller(kValues, q.cols - col);
    unpack_row(q, row, {col / kWordValues, round_up(col + count, kMxBlock) / kWordValues},
               codes.data(), scales.data());
    dequantize_row(ConstQuantized::contiguous(codes.data(), scales.data(), q.format, 1, count), 0,
                   out.slice(col, count));
  }
}

void dequantize(const Context& context, const ConstQuantized& q, std::span<const int64_t> rows,
                const Matrix& out) {
  dequantize_rows(context, q, rows, out);
}

void dequantize(const Context& context, const PackedQuantizedView& q, std::span<const int64_t> rows,
                const Matrix& out) {
  dequantize_rows(context, q, rows, out);
}

}  // namespace slantile::cpu
