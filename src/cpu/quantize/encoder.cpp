#include "cpu/quantize/encoder.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/quantize/row_loop.hpp"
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

}  // namespace slantile::cpu
