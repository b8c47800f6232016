// The f32 packers. They copy a block of either operand, of any type and at any strides, to panels.
// The bf16 packers also use them, to move words.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

template <class V>
SLANTILE_LOCAL float* panel_column(const Panels& to, int64_t col) {
  return to.data + col / kNr<V> * to.panel_stride + col % kNr<V>;
}

/// Packs the rows from `first_row` on, of the columns from `first_col` up to `end_col`, element by
/// element.
template <class V, class Format>
static void pack_gathering(const ConstMatrix& from, const Panels& to, int64_t first_row,
                           int64_t first_col, int64_t end_col) {
  for (int64_t row = first_row; row < from.rows; ++row) {
    for (int64_t col = first_col; col < end_col; col += V::kLanes) {
      const std::byte* source = from.data + (row * from.row_stride + col * from.col_stride);
      const int64_t count = smaller(V::kLanes, end_col - col);
      V::store(panel_column<V>(to, col) + row * to.row_stride,
               in_step_order<V>(gather<V>(Format{}, source, from.col_stride, count)));
    }
  }
}

/// Packs kVectors vectors of every row, from column `col` on.
template <class V, class Format, int kVectors>
SLANTILE_LOCAL void pack_narrow(const ConstMatrix from, const Panels to, int64_t col) {
  float* target = panel_column<V>(to, col);
  _Pragma("GCC unroll 4") for (int64_t row = 0; row < from.rows; ++row) {
    const std::byte* source = from.data + (row * from.row_stride + col * Format::kSize);
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      V::store(target + row * to.row_stride + v * V::kLanes,
               in_step_order<V>(V::load(Format{}, source + v * V::kLanes * Format::kSize)));
    }
  }
}

/// Packs the first `cols` of contiguous rows, which are whole vectors.
template <class V, class Format>
static void pack_rows(const ConstMatrix from, const Panels to, int64_t cols) {
  constexpr int64_t kRowsAhead = 4;
  const int64_t panels = cols / kNr<V>;
  if (panels == 1) pack_narrow<V, Format, V::kNrVectors>(from, to, 0);
  for (int64_t row = 0; row < from.rows && panels > 1; ++row) {
    const std::byte* source = from.data + row * from.row_stride;
    float* target = to.data + row * to.row_stride;
    for (int64_t panel = 0; panel < panels; ++panel) {
      prefetch(source, kRowsAhead * from.row_stride);
      SLANTILE_UNROLL
      for (int64_t v = 0; v < V::kNrVectors; ++v) {
        V::store(target + panel * to.panel_stride + v * V::kLanes,
                 in_step_order<V>(V::load(Format{}, source)));
        source += V::kLanes * Format::kSize;
      }
    }
  }
  for (int64_t col = panels * kNr<V>; col < cols; col += V::kLanes) {
    pack_narrow<V, Format, 1>(from, to, col);
  }
}

/// Packs the first `rows` x `cols` of contiguous columns, which are whole runs and whole vectors.
template <class V, class Format>
static void pack_transposing(const ConstMatrix from, const Panels to, int64_t rows, int64_t cols) {
  constexpr int64_t kRun = V::kRunBytes / Format::kSize;
  for (int64_t col = 0; col < cols; col += V::kLanes) {
    const std::byte* source = from.data + col * from.col_stride;
    float* target = panel_column<V>(to, col);
    for (int64_t row = 0; row < rows; row += kRun) {
      transpose_steps<V, Format>(source + row * Format::kSize, from.col_stride,
                                 [&](int64_t i, typename V::Vec values) SLANTILE_INLINE_LAMBDA {
                                   V::store(target + (row + i) * to.row_stride, values);
                                 });
    }
  }
}

template <class V, class Format>
static void pack_as(const ConstMatrix& from, const Panels& to) {
  int64_t vector_cols = from.cols - from.cols % V::kLanes;
  if (from.col_stride == Format::kSize) {
    pack_rows<V, Format>(from, to, vector_cols);
  } else if (from.row_stride == Format::kSize) {
    const int64_t whole_runs = from.rows - from.rows % (V::kRunBytes / Format::kSize);
    pack_transposing<V, Format>(from, to, whole_runs, vector_cols);
    pack_gathering<V, Format>(from, to, whole_runs, 0, vector_cols);
  } else {
    vector_cols = 0;
  }
  if (vector_cols < from.cols) pack_gathering<V, Format>(from, to, 0, vector_cols, from.cols);
}

template <class V>
static void pack_f32_b(const ConstMatrix& from, const Panels& to) {
  with_format(from.dtype, [&]<class Format>(Format /*format*/) { pack_as<V, Format>(from, to); });
}

template <class V>
static void pack_f32_a(const ConstMatrix& from, float* to, int64_t stride) {
  pack_f32_b<V>(from, {to, stride, kNr<V>});
}

template <class V, class Format>
SLANTILE_LOCAL typename V::Vec rounded_to(Format format, typename V::Vec values) {
  if constexpr (std::is_same_v<Format, Bf16>) {
    // A NaN made from bf16 operands has no bits in its low half, so this keeps it a NaN.
    const auto bits = cast<typename V::Ints>(values);
    return cast<typename V::Vec>((bits + 0x7fff + (bits >> 16 & 1)) & -0x10000);
  }
  std::byte stored[V::kLanes * Format::kSize];
  V::store(format, stored, values);
  return V::load(format, stored);
}

template <class V>
static void repack_f32(const RepackArgs& args) {
  if (args.dtype == DType::f32 && args.from == args.to) return;
  with_format(args.dtype, [args](auto format) {
    for (int64_t first = 0; first < args.rows * args.stride; first += args.stride) {
      _Pragma("GCC unroll 2") for (int64_t at = first; at < first + args.cols; at += V::kLanes) {
        V::store(args.to + at, rounded_to<V>(format, V::load(args.from + at)));
      }
    }
  });
}

}  // namespace slantile::cpu
