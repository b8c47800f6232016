// The packers of native bf16, where two values that follow each other in K make one word, a pair.
// The trait has 16 lanes, and adds to that of vector.hpp:
//   accumulate                      with a pair in each lane of x and y
//   pair(even, odd)                 pairs 16 values from each address, in the instruction's order
//   round_pair(even, odd)           the same from f32 vectors that hold no denormal
//   load_first(p, count)            fewer than 32 values, then zeros
#pragma once

#include "cpu/gemm/f32/pack.hpp"

namespace slantile::cpu {

inline constexpr int64_t kPairBytes = 2 * Bf16::kSize;
inline constexpr int64_t kBf16Nr = 2 * kBlockWidth;

/// The trait for moving pairs that have already been swapped.
template <class V>
struct Unswapped : V {
  static constexpr bool kSwapsPairs = false;
};

/// Packs the rows from `top` on, of the columns from `left` on, element by element.
template <class V>
static void pack_bf16_gathering(const ConstMatrix& from, const Panels& to, int64_t top,
                                int64_t left) {
  for (int64_t row = top; row < from.rows; row += 2) {
    for (int64_t col = left; col < from.cols; col += V::kLanes) {
      std::byte lines[2][V::kLanes * Bf16::kSize] = {};
      for (int64_t line = 0; line < smaller(2, from.rows - row); ++line) {
        const std::byte* source =
            from.data + ((row + line) * from.row_stride + col * from.col_stride);
        for (int64_t lane = 0; lane < smaller(V::kLanes, from.cols - col); ++lane) {
          __builtin_memcpy(lines[line] + lane * Bf16::kSize, source + lane * from.col_stride,
                           Bf16::kSize);
        }
      }
      V::store(panel_column<V>(to, col) + row / 2 * to.row_stride, V::pair(lines[0], lines[1]));
    }
  }
}

/// The whole pairs of a matrix with contiguous columns, as f32 values.
SLANTILE_LOCAL ConstMatrix as_pairs(ConstMatrix matrix) {
  matrix.dtype = DType::f32;
  matrix.rows /= 2;
  matrix.row_stride = kPairBytes;
  return matrix;
}

template <class V>
static void pack_bf16_b(const ConstMatrix& matrix, const Panels& panels) {
  constexpr int64_t kRowsAhead = 8;
  // With copies, the compiler need not read the arguments again after each store.
  const ConstMatrix from = matrix;
  const Panels to = panels;
  int64_t whole_rows = from.rows - from.rows % 2;
  if (from.col_stride == Bf16::kSize) {
    const int64_t whole_cols = from.cols - from.cols % V::kLanes;
    for (int64_t row = 0; row < whole_rows; row += 2) {
      const std::byte* even = from.data + row * from.row_stride;
      float* target = to.data + row / 2 * to.row_stride;
      for (int64_t v = 0; v < whole_cols / V::kLanes; ++v, even += V::kLanes * Bf16::kSize) {
        prefetch(even, (kRowsAhead + (v & 1)) * from.row_stride);
        V::store(target + (v >> 1) * to.panel_stride + (v & 1) * V::kLanes,
                 V::pair(even, even + from.row_stride));
      }
    }
    ConstMatrix upper = from;
    upper.rows = whole_rows;
    if (whole_cols < from.cols) pack_bf16_gathering<V>(upper, to, 0, whole_cols);
  } else if (from.row_stride == Bf16::kSize) {
    pack_as<V, F32>(as_pairs(from), to);
  } else {
    whole_rows = 0;
  }
  if (whole_rows < from.rows) pack_bf16_gathering<V>(from, to, whole_rows, 0);
}

template <class V>
static void pack_bf16_a(const ConstMatrix& matrix, float* to, int64_t stride) {
  const ConstMatrix from = matrix;
  if (from.col_stride == Bf16::kSize) {
    const int64_t whole = from.cols / (2 * V::kLanes) * V::kLanes;
    for (int64_t row = 0; row < from.rows; ++row, to += stride) {
      const std::byte* source = from.data + row * from.row_stride;
      _Pragma("GCC unroll 4") for (int64_t at = 0; at < whole; at += V::kLanes) {
        V::store(to + at, in_step_order<V>(V::load(F32{}, source + at * kPairBytes)));
      }
      if (2 * whole == from.cols) continue;
      V::store(to + whole,
               in_step_order<V>(V::load_first(source + whole * kPairBytes, from.cols - 2 * whole)));
    }
    return;
  }
  // The rows of the transposed matrix are paired, and the pairs transposed back.
  alignas(kCacheLine) float staged[kSumBlock * kBf16Nr];
  for (int64_t row = 0; row < from.rows; row += kBf16Nr) {
    const int64_t rows = smaller(kBf16Nr, from.rows - row);
    pack_bf16_b<V>({from.data + row * from.row_stride, DType::bf16, from.cols, rows,
                    from.col_stride, from.row_stride},
                   {staged, kBf16Nr, 0});
    pack_as<Unswapped<V>, F32>({reinterpret_cast<const std::byte*>(staged), DType::f32, rows,
                                ceil_div(from.cols, 2), kPairBytes, kBf16Nr * kPairBytes},
                               {to + row * stride, stride, kBf16Nr});
  }
}

template <class V>
static void repack_bf16(const RepackArgs& arguments) {
  const RepackArgs args = arguments;
  for (int64_t row = 0; row < args.rows; row += 2) {
    const float* from = args.from + row * args.stride;
    for (int64_t col = 0; col < args.cols; col += V::kLanes) {
      const typename V::Vec even = V::load(from + col);
      const typename V::Vec odd =
          row + 1 < args.rows ? V::load(from + args.stride + col) : V::zero();
      V::store(args.to + row / 2 * args.stride + col, V::round_pair(even, odd));
    }
  }
}

}  // namespace slantile::cpu
