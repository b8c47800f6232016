#include "cpu/quantize/encoder.hpp"

#include <algorithm>
#include <cstring>

#include "format/codes.hpp"

namespace slantile::cpu {
namespace {

/// A longer row is read twice, once for its peak and once for its codes.
constexpr int64_t kPiece = 32768;

/// Fills the last group of values with zeros, and returns how many there are then.
int64_t pad(float* values, int64_t count) {
  const int64_t padded = round_up(count, kEncodeGroup);
  std::fill(values + count, values + padded, 0.0F);
  return padded;
}

void write_bytes(const std::byte* from, const Matrix& to, int64_t row, int64_t col, int64_t count) {
  if (to.col_stride == 1 && count > 0) {
    std::memcpy(to.at(row, col), from, static_cast<size_t>(count));
    return;
  }
  for (int64_t i = 0; i < count; ++i) *to.at(row, col + i) = from[i];
}

/// Calls `body(worker, row)` for each row, on as many threads as the work is worth.
class RowLoop {
 public:
  RowLoop(const Context& context, int64_t rows, int64_t cols)
      : context_(context), rows_(rows), rows_per_draw_(ceil_div(kPiece, cols + kEncodeGroup)) {}

  [[nodiscard]] int64_t workers() const { return workers_; }

  template <class Body>
  void run(const Body& body) const {
    context_.parallel_for(draws_, workers_, [&](int64_t worker, int64_t draw) {
      const Range rows = Range{0, rows_}.piece(draw * rows_per_draw_, rows_per_draw_);
      for (int64_t row = rows.begin; row < rows.end; ++row) body(worker, row);
    });
  }

 private:
  const Context& context_;
  int64_t rows_;
  int64_t rows_per_draw_;
  int64_t draws_ = ceil_div(rows_, rows_per_draw_);
  int64_t workers_ = std::clamp<int64_t>(draws_, 1, context_.threads);
};

/// `cols` of a row of 4-bit codes, from an even column on.
template <class Value>
void decode_nibbles(const ConstMatrix codes, const Matrix out, int64_t row, Range cols, float scale,
                    const Value& value) {
  float table[16];
  for (uint32_t code = 0; code < 16; ++code) table[code] = value(code) * scale;
  const std::byte* from = codes.at(row, cols.begin / 2);
  std::byte* to = out.at(row, cols.begin);
  for (int64_t i = 0; i < cols.size() / 2; ++i) {
    const auto byte = static_cast<uint32_t>(from[i * codes.col_stride]);
    store_unaligned(to + 2 * i * out.col_stride, table[nibble_of(byte, 0)]);
    store_unaligned(to + (2 * i + 1) * out.col_stride, table[nibble_of(byte, 1)]);
  }
  if (cols.size() % 2 != 0) {
    const auto byte = static_cast<uint32_t>(*codes.at(row, cols.end / 2));
    store_unaligned(out.at(row, cols.end - 1), table[nibble_of(byte, 0)]);
  }
}

void decode_row(const ConstQuantized q, const Matrix out, int64_t row) {
  const Range all{0, q.cols};
  if (q.format == QuantFormat::mxfp4) {
    for (int64_t col = 0; col < q.cols; col += kMxBlock) {
      const float scale = e8m0_value(static_cast<uint32_t>(*q.scales.at(row, col / kMxBlock)));
      decode_nibbles(q.codes, out, row, all.piece(col, kMxBlock), scale,
                     [](uint32_t code) { return e2m1_value(code); });
    }
    return;
  }
  const float scale = read(F32{}, q.scales.at(row, 0));
  if (q.format == QuantFormat::int4) {
    return decode_nibbles(q.codes, out, row, all, scale,
                          [](uint32_t code) { return static_cast<float>(int4_value(code)); });
  }
  const std::byte* from = q.codes.at(row, 0);
  std::byte* to = out.at(row, 0);
  for (int64_t col = 0; col < q.cols; ++col) {
    const auto code = load_unaligned<int8_t>(from + col * q.codes.col_stride);
    store_unaligned(to + col * out.col_stride, static_cast<float>(code) * scale);
  }
}

}  // namespace

uint32_t Encoder::peak(float* space, int64_t count) const {
  return kernels_.peak(space, pad(space, count));
}

void Encoder::encode(float* space, int64_t row, Range cols, uint32_t row_peak) const {
  const QuantFormat format = out_.format;
  const int64_t count = pad(space, cols.size());
  auto* codes = reinterpret_cast<std::byte*>(space + count);
  if (has_group_scales(format)) {
    std::byte* scales = codes + count / 2;
    kernels_.encode_mx(space, count, mx_offset(options_.dst_max), codes, scales);
    write_bytes(scales, out_.scales, row, cols.begin / kMxBlock, scale_cols(format, cols.size()));
  } else {
    const float scale = int_scale(row_peak, options_.clip_ratio, largest_integer(format));
    kernels_.encode_int(space, count, traits_of(format).bits, scale, codes);
    store_unaligned(out_.scales.at(row, 0), scale);
  }
  write_bytes(codes, out_.codes, row, code_cols(format, cols.begin),
              code_cols(format, cols.size()));
}

void quantize(const Context& context, const ConstMatrix& x, const Quantized& out,
              const QuantizeOptions& options) {
  if (out.scales.empty()) return;
  const Encoder encoder(*context.isa.encode, out, options);
  const RowLoop loop(context, x.rows, x.cols);
  const Scratch scratch = context.arena.take(
      loop.workers(), Encoder::space_bytes(std::clamp<int64_t>(x.cols, 1, kPiece)));
  const Range all{0, x.cols};
  loop.run([&](int64_t worker, int64_t row) {
    auto* space = reinterpret_cast<float*>(scratch.of(worker));
    const auto load = [&](int64_t col) {
      const Range cols = all.piece(col, kPiece);
      context.isa.kernels->gemm.pack_a(x.block(row, col, 1, cols.size()), space, 0);
      return cols;
    };
    if (x.cols <= kPiece) {
      if (x.cols > 0) load(0);
      return encoder.encode_row(space, row);
    }
    uint32_t peak = 0;
    for (int64_t col = 0; !has_group_scales(out.format) && col < x.cols; col += kPiece) {
      peak = std::max(peak, encoder.peak(space, load(col).size()));
    }
    for (int64_t col = 0; col < x.cols; col += kPiece) encoder.encode(space, row, load(col), peak);
  });
}

void dequantize(const Context& context, const ConstQuantized& q, const Matrix& out) {
  if (out.empty()) return;
  RowLoop(context, q.rows(), q.cols).run([&](int64_t /*worker*/, int64_t row) {
    decode_row(q, out, row);
  });
}

}  // namespace slantile::cpu
