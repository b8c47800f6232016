#include "cuda/quant/encoder.hpp"
#include "cuda/quant/quant.hpp"

namespace slantile::cuda {
namespace {

/// A block for each row. The integer formats read it twice, the second time from the cache.
struct QuantizeRows {
  static constexpr int kMostThreads = 256;
  static constexpr int kResidentBlocks = 3;

  ConstMatrix x;
  CodeWriter writer;

  SLANTILE_DEVICE void run() const {
    for (int64_t index = block_index(); index < x.rows; index += block_count()) {
      const ConstVector row{x.data + index * x.row_stride, x.dtype, x.cols, x.col_stride};
      uint32_t peak = 0;
      SLANTILE_ROLLED
      for (int64_t first = 8 * thread_index(); writer.needs_peak() && first < x.cols;
           first += 8 * thread_count()) {
        peak = higher(peak, peak_of(load_eight(row, first)));
      }
      writer.write(index, int64_t{0}, x.cols, peak, 0,
                   [&](int64_t first) { return load_eight(row, first); });
      sync_block();
    }
  }
};

struct DequantizeRows {
  static constexpr int kMostThreads = 256;
  static constexpr int kResidentBlocks = 6;

  ConstQuantized q;
  Matrix out;

  SLANTILE_DEVICE void run() const {
    for (int64_t i = block_index() * kMostThreads + thread_index(); i < out.rows * out.cols;
         i += block_count() * kMostThreads) {
      const int64_t row = i / out.cols;
      const int64_t col = i % out.cols;
      store_bits(out.data + (row * out.row_stride + col * out.col_stride), 4,
                 bits_of(value(row, col)));
    }
  }

  [[nodiscard]] SLANTILE_DEVICE float value(int64_t row, int64_t col) const {
    const int64_t place = q.format == QuantFormat::int8 ? col : col / 2;
    const auto byte = load_global<uint8_t>(q.codes.data +
                                           (row * q.codes.row_stride + place * q.codes.col_stride));
    const std::byte* scales = q.scales.data + row * q.scales.row_stride;
    if (q.format == QuantFormat::mxfp4) {
      return e2m1_value(nibble_of(byte, col)) *
             e8m0_value(load_global<uint8_t>(scales + col / kMxBlock * q.scales.col_stride));
    }
    const int32_t code = q.format == QuantFormat::int8 ? static_cast<int8_t>(byte)
                                                       : int4_value(nibble_of(byte, col));
    return static_cast<float>(code) * load_value(DType::f32, scales);
  }
};

}  // namespace

void quantize_rows(const Device& device, const ConstMatrix& x, const Quantized& out,
                   const QuantizeOptions& options) {
  constexpr int kMost = QuantizeRows::kMostThreads;
  const int64_t threads = smaller(round_up(x.cols / 8 + 1, kWarpLanes), kMost);
  const int64_t blocks = device.gpu().resident_blocks(
      kAcrossBlockBytes, QuantizeRows::kResidentBlocks * kMost / threads);
  launch(device, {smaller(x.rows, blocks), static_cast<int>(threads), kAcrossBlockBytes},
         QuantizeRows{x, {out, options}});
}

void dequantize_rows(const Device& device, const ConstQuantized& q, const Matrix& out) {
  launch_persistent(device, ceil_div(out.rows * out.cols, DequantizeRows::kMostThreads), 0,
                    DequantizeRows{q, out});
}

}  // namespace slantile::cuda
