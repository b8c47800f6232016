// Turns values into codes and scales, eight values in each thread. A "peak" is the largest
// magnitude of a row or group, as in format/codes.hpp.
#pragma once

#include "cuda/runtime/values.hpp"
#include "format/codes.hpp"

namespace slantile::cuda {

SLANTILE_DEVICE uint32_t higher(uint32_t x, uint32_t y) { return x > y ? x : y; }

SLANTILE_DEVICE uint32_t peak_of(const Eight& values) {
  uint32_t peak = 0;
  SLANTILE_UNROLLED
  for (const float value : values.at) peak = higher(peak, magnitude_bits(value));
  return peak;
}

/// Gives the codes of `int_code`, with one division for each scale. With a correctly rounded
/// reciprocal, one correction by the exact remainder gives the correctly rounded quotient.
class IntRounder {
 public:
  /// A tiny scale and its values are raised first, so that the remainder cannot underflow. Where
  /// the scale is not positive, every value is clamped to zero.
  SLANTILE_DEVICE IntRounder(float scale, int32_t qmax)
      : lift_(scale < 0x1p-64F ? 0x1p64F : 1),
        scale_(scale > 0 ? scale * lift_ : 1),
        reciprocal_(1 / scale_),
        lowest_(scale > 0 ? scale_ * static_cast<float>(-qmax - 1) : 0),
        highest_(scale > 0 ? scale_ * static_cast<float>(qmax) : 0) {}

  /// The code is in the low byte, as a two's complement number.
  [[nodiscard]] SLANTILE_DEVICE uint32_t code(float value) const {
    const float x = clamped(value * lift_, lowest_, highest_);
    const float guess = x * reciprocal_;
    return bits_of(fused(fused(-guess, scale_, x), reciprocal_, guess) + 0x1.8p23F);
  }

 private:
  float lift_;
  float scale_;
  float reciprocal_;
  float lowest_;
  float highest_;
};

class CodeWriter {
 public:
  CodeWriter(const Quantized& out, const QuantizeOptions& options)
      : out_(out),
        clip_ratio_(options.clip_ratio),
        mx_offset_(mx_offset(options.dst_max)),
        qmax_(largest_integer(out.format)),
        has_row_scale_(!has_group_scales(out.format)),
        has_byte_codes_(traits_of(out.format).bits == 8) {}

  /// Whether the scale follows from the peak of the whole row, which `write` must then be given.
  [[nodiscard]] SLANTILE_DEVICE bool needs_peak() const { return has_row_scale_; }

  /// The block writes `count` codes of a row from `first` on, which is a multiple of 32. `peak` is
  /// this thread's share of the row's. `values(i)` gives eight from `first + i` on, with zeros past
  /// the end, and is called after a barrier. `room` is shared memory for `across_block`.
  template <class Index, class Values>
  SLANTILE_DEVICE void write(int64_t row, Index first, Index count, uint32_t peak, Shared room,
                             const Values& values) const {
    const auto highest = [](uint32_t x, uint32_t y) { return higher(x, y); };
    const float scale = int_scale(across_block(peak, room, highest), clip_ratio_, qmax_);
    const IntRounder rounder(scale, qmax_);
    std::byte* scales = out_.scales.data + row * out_.scales.row_stride;
    std::byte* codes = out_.codes.data + row * out_.codes.row_stride;
    if (needs_peak() && first == 0 && thread_index() == 0) store_bits(scales, 4, bits_of(scale));

    SLANTILE_ROLLED
    for (Index start = 8 * kWarpLanes * warp_index(); start < count; start += 8 * thread_count()) {
      const Index index = start + 8 * lane_index();
      const int left = within(count - index, 16);
      const Eight eight = left > 0 ? values(index) : Eight{};
      uint32_t each[8];
      if (needs_peak()) {
        SLANTILE_UNROLLED
        for (int i = 0; i < 8; ++i) each[i] = rounder.code(eight.at[i]);
      } else {
        const uint32_t exponent = mx_exponent(across_lanes<4>(peak_of(eight), highest), mx_offset_);
        SLANTILE_UNROLLED
        for (int i = 0; i < 8; ++i) each[i] = mx_code(eight.at[i], exponent);
        if (left > 0 && lane_index() % 4 == 0) {
          store_global(scales + (first + index) / kMxBlock * out_.scales.col_stride,
                       static_cast<uint8_t>(exponent));
        }
      }
      if (has_byte_codes_) {
        put<8>(codes, first + index, left, each);
      } else {
        put<4>(codes, (first + index) / 2, (left + 1) / 2, each);
      }
    }
  }

 private:
  /// Stores up to `count` of the kBits bytes that the low kBits bits of eight codes make.
  template <int kBits>
  SLANTILE_DEVICE void put(std::byte* row, int64_t byte, int count,
                           const uint32_t (&codes)[8]) const {
    Words<kBits / 4> words{};
    SLANTILE_UNROLLED
    for (int i = 0; i < 8; ++i) {
      words.at[i * kBits / 32] |= (codes[i] & ((1U << kBits) - 1)) << i * kBits % 32;
    }
    const int64_t step = out_.codes.col_stride;
    std::byte* to = row + byte * step;
    if (count >= kBits && step == 1 && is_aligned(kBits, to)) return store_global(to, words);
    SLANTILE_UNROLLED
    for (int i = 0; i < kBits; ++i) {
      if (i < count)
        store_global(to + i * step, static_cast<uint8_t>(words.at[i / 4] >> i % 4 * 8));
    }
  }

  Quantized out_;
  float clip_ratio_;
  int32_t mx_offset_;
  int32_t qmax_;
  bool has_row_scale_;
  bool has_byte_codes_;
};

}  // namespace slantile::cuda
