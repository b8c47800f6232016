// Builds the table of direct kernels from a trait, and has those that do not multiply much.
#pragma once

#include <type_traits>

#include "cpu/gemm/direct/by_rows.hpp"
#include "cpu/gemm/direct/tiny.hpp"
#include "cpu/gemm/direct/transposing.hpp"
#include "cpu/gemm/f32/flushing.hpp"

namespace slantile::cpu {

template <class V>
static void multiply_flushing(const DirectArgs& args) {
  for (int64_t p = 0; p < args.count; ++p) {
    for (int64_t row = 0; row < args.rows; ++row) {
      for (int64_t col = 0; col < args.cols; col += V::kLanes) {
        const std::byte* a = args.a.data + (p * args.a.step + row * args.a.row_stride);
        const std::byte* b = args.b.data + (p * args.b.step + col * args.b.col_stride);
        const int64_t count = smaller(V::kLanes, args.cols - col);
        const auto load = [](const Series& of, const std::byte* from, int64_t stride,
                             int64_t lanes) {
          return of.dtype == DType::f32 ? gather<V>(F32{}, from, stride, lanes)
                                        : gather<V>(Bf16{}, from, stride, lanes);
        };
        typename V::Vec sum = V::zero();
        for (int64_t k = 0; k < args.depth; ++k) {
          sum = Flushing<V>::accumulate(
              sum, load(args.a, a + k * args.a.col_stride, 0, count),
              load(args.b, b + k * args.b.row_stride, args.b.col_stride, count));
        }
        add_to_sums<Flushing<V> >(sums_at(args, p, row, col), sum, count, begins_sums(args, p),
                                  args.start);
      }
    }
  }
}

/// `load` reads a whole vector of a row.
template <class V, class Format, class Load>
SLANTILE_LOCAL void copy_rows(const Series& from, const FloatSeries& to, int64_t rows, int64_t cols,
                              const Load& load) {
  const int64_t rest = cols % V::kLanes;
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* source = from.data + row * from.row_stride;
    float* target = to.data + row * to.row_stride;
    int64_t col = 0;
    SLANTILE_NO_UNROLL
    for (; col < cols - rest; col += V::kLanes)
      V::store(target + col, load(source + col * from.col_stride));
    if (rest == 0) continue;
    source += col * from.col_stride;
    V::store_first(target + col,
                   from.col_stride == Format::kSize
                       ? load_lanes<V>(Format{}, source, rest)
                       : gather<V>(Format{}, source, from.col_stride, rest),
                   rest);
  }
}

template <class V, class Format>
SLANTILE_LOCAL void copy_columns(const Series& from, const FloatSeries& to, int64_t rows,
                                 int64_t cols) {
  for (int64_t col = 0; col < cols; col += V::kLanes) {
    const Lines lines{from.data + col * from.col_stride, from.col_stride,
                      smaller(V::kLanes, cols - col), rows, V::kLanes * from.col_stride};
    for (int64_t row = 0; row < rows; row += V::kLanes) {
      float* target = opaque(to.data + (row * to.row_stride + col));
      with_square<V, Format>(lines, row, smaller(V::kLanes, rows - row),
                             [&](const auto& square, int64_t length) SLANTILE_INLINE_LAMBDA {
                               SLANTILE_UNROLL
                               for (int64_t i = 0; i < V::kLanes; ++i) {
                                 if (i >= length) break;
                                 float* line = target + i * to.row_stride;
                                 lines.count == V::kLanes
                                     ? V::store(line, square[i])
                                     : V::store_first(line, square[i], lines.count);
                               }
                             });
    }
  }
}

template <class Format>
SLANTILE_LOCAL void copy_line(const std::byte* from, int64_t from_stride, float* to,
                              int64_t to_stride, int64_t count) {
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; ++i) {
    to[i * to_stride] = read(Format{}, from + i * from_stride);
  }
}

template <class V, class Format>
static void copy_as(const Series from, const FloatSeries to, int64_t count, int64_t rows,
                    int64_t cols) {
  const auto for_each = [&](const auto& copy_one) SLANTILE_INLINE_LAMBDA {
    for (int64_t p = 0; p < count; ++p) {
      copy_one(Series{from.data + p * from.step, from.dtype, from.row_stride, from.col_stride, 0},
               FloatSeries{to.data + p * to.step, to.row_stride, 0});
    }
  };
  const auto by_rows = [&](const auto& load) SLANTILE_INLINE_LAMBDA {
    for_each([&](Series x, FloatSeries y)
                 SLANTILE_INLINE_LAMBDA { copy_rows<V, Format>(x, y, rows, cols, load); });
  };
  if (from.col_stride == Format::kSize) {
    by_rows([](const std::byte* at) SLANTILE_INLINE_LAMBDA { return V::load(Format{}, at); });
  } else if (std::is_same_v<Format, F32> && from.col_stride == 2 * F32::kSize &&
             cols >= 4 * V::kLanes) {
    by_rows([](const std::byte* at) SLANTILE_INLINE_LAMBDA { return V::load_alternate(at); });
  } else if (from.row_stride == Format::kSize &&
             smaller(rows, V::kLanes) * smaller(cols, V::kLanes) >= 2 * V::kLanes) {
    for_each([&](Series x, FloatSeries y)
                 SLANTILE_INLINE_LAMBDA { copy_columns<V, Format>(x, y, rows, cols); });
  } else if (std::is_same_v<Format, F16> && 2 * cols >= V::kLanes) {
    // One f16 value is slow to convert.
    by_rows(
        [&](const std::byte* at) { return gather<V>(Format{}, at, from.col_stride, V::kLanes); });
  } else if (count > 4 * cols && count > rows && rows * cols <= 64) {
    // Single values are copied along the longest axis: the series, a column or a row.
    for (int64_t i = 0; i < rows * cols; ++i) {
      const int64_t row = i / cols;
      const int64_t col = i % cols;
      copy_line<Format>(from.data + (row * from.row_stride + col * from.col_stride), from.step,
                        to.data + (row * to.row_stride + col), to.step, count);
    }
  } else if (cols < 16 && rows > cols) {
    for_each([&](Series x, FloatSeries y) SLANTILE_INLINE_LAMBDA {
      for (int64_t col = 0; col < cols; ++col) {
        copy_line<Format>(x.data + col * x.col_stride, x.row_stride, y.data + col, y.row_stride,
                          rows);
      }
    });
  } else {
    for_each([&](Series x, FloatSeries y) SLANTILE_INLINE_LAMBDA {
      for (int64_t row = 0; row < rows; ++row) {
        copy_line<Format>(x.data + row * x.row_stride, x.col_stride, y.data + row * y.row_stride, 1,
                          cols);
      }
    });
  }
}

template <class V>
static void copy_series(const Series& from, const FloatSeries& to, int64_t count, int64_t rows,
                        int64_t cols) {
  with_format(from.dtype, [&]<class Format>(Format /*format*/) {
    copy_as<V, Format>(from, to, count, rows, cols);
  });
}

template <class V>
static void add_blocks(float* total, int64_t count, int64_t size, bool flushes) {
  for (int64_t at = 0; at < size; at += V::kLanes) {
    const int64_t lanes = smaller(V::kLanes, size - at);
    typename V::Vec sum = load_lanes<V>(total + at, lanes);
    for (int64_t block = 1; block <= count; ++block) {
      const typename V::Vec next = load_lanes<V>(total + block * size + at, lanes);
      sum = flushes ? Flushing<V>::add(sum, next) : V::add(sum, next);
    }
    store_lanes_to<V>(total + at, sum, lanes);
  }
}

template <class V>
static constexpr DirectKernels direct_kernels_over() {
  return {.lanes = V::kLanes,
          .by_rows = multiply_by_rows<V>,
          .by_columns = multiply_by_columns<V>,
          .by_products = multiply_by_products<V>,
          .flushing = multiply_flushing<V>,
          .tiny = multiply_tiny<V>,
          .copy = copy_series<V>,
          .add_blocks = add_blocks<V>};
}

}  // namespace slantile::cpu
