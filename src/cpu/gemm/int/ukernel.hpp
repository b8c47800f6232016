// Products of codes. Lanes are output columns, and each step takes four bytes of K. The microkernel
// reads weights that were unpacked to a panel in L1; the stream kernel unpacks them in registers.
#pragma once

#include "cpu/gemm/int/pack.hpp"
#include "cpu/gemm/int/steps_by_lane.hpp"

// With that pass on and only 16 registers, g++ moves the sums of a tile about and spills one.
#if defined(__clang__) || defined(__AVX512F__) || defined(__aarch64__)
#define SLANTILE_SUMS_KEPT [[gnu::noinline]]
#else
#define SLANTILE_SUMS_KEPT [[gnu::noinline, gnu::optimize("no-tree-coalesce-vars")]]
#endif

namespace slantile::cpu {

/// A register tile of sums over one group of words, and the totals in memory that they join.
/// With kSquares, each two rows are held as `dot_square` has them while words are added.
template <class V, QuantFormat kFormat, int kRows, int kVectors, bool kSquares = false>
struct CodeTile {
  using Ints = typename V::Ints;
  using Vec = typename V::Vec;
  static constexpr int64_t kGroup = kGroupWords<V, kFormat>;

  std::byte* totals;
  int64_t stride;  ///< between rows, in bytes
  int64_t strip_stride = kBlockWidth * F32::kSize;
  Ints sums[kSquares ? round_up(kRows, 2) : kRows][kVectors];

  template <class Visit>
  [[gnu::always_inline]] void for_each(const Visit& visit) {
    std::byte* line = totals;
    SLANTILE_UNROLL
    for (int64_t row = 0; row < kRows; ++row, line += stride) {
      SLANTILE_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        const int64_t lane = v * V::kLanes;
        visit(row, v, line + lane / kBlockWidth * strip_stride + lane % kBlockWidth * F32::kSize);
      }
    }
  }

  [[gnu::always_inline]] void clear_totals() {
    for_each([](int64_t /*row*/, int64_t /*v*/, std::byte* total)
                 SLANTILE_INLINE_LAMBDA { store_lanes(total, Ints{}); });
  }

  /// One block of K. `add_words(word)` adds kMxWords words to `sums`. MXFP4's `scales` have a row
  /// for each group.
  template <class AddWords>
  [[gnu::always_inline]] void add_block(const CodeRow* a, int64_t depth, const AddWords& add_words,
                                        const float* scales) {
    SLANTILE_NO_UNROLL
    for (int64_t first = 0, group = 0; first < depth; first += kGroup, ++group) {
      for_each([&](int64_t row, int64_t v, std::byte* /*total*/)
                   SLANTILE_INLINE_LAMBDA { sums[row][v] = splat<V>(a[row].starts[group]); });
      if constexpr (kSquares) swap_rows_and_squares<kRows>(sums);
      const int64_t end = kGroup == kMxWords ? first + kGroup : smaller(first + kGroup, depth);
      int64_t word = first;
      do {
        add_words(word);
        word += kMxWords;
      } while (word < end);
      if constexpr (kSquares) swap_rows_and_squares<round_up(kRows, 2)>(sums);

      if constexpr (kIsMx<kFormat>) {
        Vec of_b[kVectors];
        SLANTILE_UNROLL
        for (int64_t v = 0; v < kVectors; ++v)
          of_b[v] = V::load(scales + (group * kVectors + v) * V::kLanes);
        for_each([&](int64_t row, int64_t v, std::byte* total) SLANTILE_INLINE_LAMBDA {
          const Vec sum = __builtin_convertvector(V::total(sums[row][v]), Vec);
          const Vec scale = V::broadcast(a[row].scales[group]) * of_b[v];
          store_lanes(total, V::fma(sum, scale, load_unaligned<Vec>(total)));
        });
      } else {
        for_each([&](int64_t row, int64_t v, std::byte* total) SLANTILE_INLINE_LAMBDA {
          store_lanes(total, load_ints<V>(total) - V::total(sums[row][v]));
        });
      }
    }
  }
};

template <class V, QuantFormat kFormat, int kRows>
SLANTILE_SUMS_KEPT static void multiply_code_tile(const CodeRow* a, const std::byte* b,
                                                  std::byte* totals, const BlockProduct& product,
                                                  Lookahead& ahead) {
  using Ints = typename V::Ints;
  constexpr int kVectors = V::kCodeVectors;
  constexpr int64_t kStepBytes = kCodePanelCols<V> * kWordBytes;
  // A short tile, or two taller ones, then fetch as many lines as a panel has.
  constexpr int64_t kLinesAtOnce = kMxWords * kStepBytes / kCacheLine / (kRows > 2 ? 2 : 1);
  CodeTile<V, kFormat, kRows, kVectors, DotsSquares<V>> tile;
  tile.totals = totals;
  tile.stride = product.sums_stride * F32::kSize;
  if (product.first) {
    tile.clear_totals();
  } else {
    tile.for_each([](int64_t /*row*/, int64_t v, std::byte* total) SLANTILE_INLINE_LAMBDA {
      if (v * kVectorBytes<V> % kCacheLine == 0) prefetch(total, 0);
    });
  }

  while (ahead.count < kLinesAtOnce && ahead.next != nullptr) ahead = *ahead.next;
  const int64_t lines =
      smaller(ahead.count / kLinesAtOnce, product.depth / kMxWords) * kLinesAtOnce;
  const uintptr_t base = ahead.base;
  const int64_t* offset = ahead.offsets;
  const int64_t* const end_of_offsets = ahead.offsets += lines;
  ahead.count -= lines;

  const auto add_words = [&](int64_t word) SLANTILE_INLINE_LAMBDA {
    if (offset != end_of_offsets) {
      SLANTILE_UNROLL
      for (int64_t line = 0; line < kLinesAtOnce; ++line) {
        prefetch(base + static_cast<uintptr_t>(*offset++));
      }
    }
    const std::byte* weights = b + 2 * word * kStepBytes;
    if constexpr (DotsSquares<V>) {
      return add_squares<V, kRows>(a, word, weights, tile.sums);
    } else if constexpr (DotsByElement<V>) {
      return add_by_elements<V>(a, word, weights, tile.sums);
    }
    SLANTILE_UNROLL
    for (int64_t step = 0; step < 2 * kMxWords; ++step) {
      Ints of_b[kVectors];
      SLANTILE_UNROLL
      for (int64_t v = 0; v < kVectors; ++v) {
        of_b[v] = load_ints<V>(weights + step * kStepBytes + v * kVectorBytes<V>);
      }
      SLANTILE_UNROLL
      for (int64_t row = 0; row < kRows; ++row) {
        const Ints of_a = splat<V>(a[row].values[step % 2][word + step / 2]);
        SLANTILE_UNROLL
        for (int64_t v = 0; v < kVectors; ++v) {
          tile.sums[row][v] = V::dot(tile.sums[row][v], of_b[v], of_a);
        }
      }
    }
  };
  tile.add_block(a, product.depth, add_words,
                 reinterpret_cast<const float*>(b + kCodePanelCols<V> * kCodeColScales));
}

template <class V, QuantFormat kFormat>
static void multiply_codes(const BlockProduct& product) {
  Lookahead ahead = product.ahead;
  for (int64_t col = 0; col < product.cols; col += kCodePanelCols<V>) {
    int64_t row = 0;
    const auto tiles_of = [&](auto height) SLANTILE_INLINE_LAMBDA {
      constexpr int kRows = decltype(height)::value;
      for (; row + kRows <= product.rows; row += kRows) {
        multiply_code_tile<V, kFormat, kRows>(
            reinterpret_cast<const CodeRow*>(product.a) + row, product.b + col * kCodeColBytes,
            product.sums + (row * product.sums_stride + col) * F32::kSize, product, ahead);
      }
    };
    tiles_of(Constant<V::kCodeRows>{});
    if constexpr (V::kCodeRows > 8) tiles_of(Constant<8>{});
    if constexpr (V::kCodeRows > 4) tiles_of(Constant<4>{});
    if constexpr (V::kCodeRows > 2) tiles_of(Constant<2>{});
    tiles_of(Constant<1>{});
  }
}

/// kStrips strips, the first at `col` and the others `gap` columns apart, over the whole depth.
template <class V, QuantFormat kFormat, int kRows, int64_t kStrips>
SLANTILE_SUMS_KEPT static void stream_code_strips(const StreamProduct& product, const Strips& b,
                                                  int64_t col, int64_t gap) {
  using Ints = typename V::Ints;
  constexpr int64_t kCols = kStrips * kBlockWidth;
  constexpr int kVectors = kCols / V::kLanes;
  constexpr int64_t kLine = kBlockWidth * kWordBytes;
  constexpr int64_t kAhead = 2048;
  CodeTile<V, kFormat, kRows, kVectors> tile;
  tile.totals = product.sums + col * F32::kSize;
  tile.stride = product.sums_stride * F32::kSize;
  tile.strip_stride = gap * F32::kSize;
  if (product.first) tile.clear_totals();

  const auto* a = reinterpret_cast<const CodeRow*>(product.a);
  const std::byte* codes[kStrips];
  const auto load_words = [&](int64_t word, int64_t v) SLANTILE_INLINE_LAMBDA {
    const int64_t lane = v * V::kLanes % kBlockWidth;
    const std::byte* from = codes[v * V::kLanes / kBlockWidth] + word * kLine + lane * kWordBytes;
    if (lane == 0) prefetch(from, kAhead);
    return load_ints<V>(from);
  };
  const auto add_words = [&](int64_t first) SLANTILE_INLINE_LAMBDA {
    if constexpr (DotsByElement<V>) {
      return stream_by_elements<V, kFormat>(a, first, load_words, tile.sums);
    }
    SLANTILE_UNROLL
    for (int64_t word = 0; word < kMxWords; ++word) {
      SLANTILE_UNROLL
      for (int64_t v = 0; v < kVectors; v += 2) {
        const Ints words[2] = {load_words(first + word, v), load_words(first + word, v + 1)};
        SLANTILE_UNROLL
        for (int64_t half = 0; half < 2; ++half) {
          const Ints left = weight_bytes<V, kFormat>(words[0], half);
          const Ints right = weight_bytes<V, kFormat>(words[1], half);
          SLANTILE_UNROLL
          for (int64_t row = 0; row < kRows; ++row) {
            const Ints of_a = splat<V>(a[row].values[half][first + word]);
            tile.sums[row][v] = V::dot(tile.sums[row][v], left, of_a);
            tile.sums[row][v + 1] = V::dot(tile.sums[row][v + 1], right, of_a);
          }
        }
      }
    }
  };
  const int64_t depth = product.b.rows;
  for (int64_t k = 0; k < depth; k += kCodeBlock, a += kRows) {
    const int64_t words = smaller(kCodeBlock, depth - k);
    float scales[kMxPerBlock][kCols];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < kStrips; ++i) {
      const int64_t strip = (col + i * gap) / kBlockWidth;
      codes[i] = b.codes + strip * b.code_stride + k * kLine;
      if constexpr (kIsMx<kFormat>) {
        widen_weight_scales<V>(b.scales + strip * b.scale_stride + k / kMxWords * kBlockWidth,
                               codes[i], words / kMxWords, scales[0] + i * kBlockWidth, kCols);
      }
    }
    tile.add_block(a, words, add_words, scales[0]);
  }
}

/// Strips follow each other in memory, so equal parts of the columns are long sequential streams.
template <class V, QuantFormat kFormat>
static void stream_codes(const StreamProduct& product, const Strips& b) {
  with_constant<V::kCodeStreamRows>(product.rows, [&](auto rows) {
    constexpr int kRows = decltype(rows)::value;
    constexpr bool kWide = kStreamCols / V::kLanes * kRows <= V::kCodeStreamSums;
    constexpr int64_t kStrips = kWide ? kStreamCols / kBlockWidth : 1;
    const int64_t part = product.b.cols / kStrips;
    for (int64_t col = 0; col < part; col += kBlockWidth) {
      stream_code_strips<V, kFormat, kRows, kStrips>(product, b, col, part);
    }
  });
}

template <class V, bool kScales>
static void finish_codes(const CodeEpilogue& epilogue) {
  using Vec = typename V::Vec;
  with_format(epilogue.out.dtype, [epilogue]<class Format>(Format format) {
    const Matrix& out = epilogue.out;
    const int64_t vector_cols =
        out.col_stride == Format::kSize ? out.cols - out.cols % V::kLanes : 0;
    for (int64_t row = 0; row < out.rows; ++row) {
      const std::byte* sums = epilogue.sums + row * epilogue.sums_stride * F32::kSize;
      const ConstMatrix& scales = epilogue.row_scales;
      const Vec row_scale =
          V::broadcast(kScales ? read(F32{}, scales.data + row * scales.row_stride) : 1);
      const auto result = [&](int64_t col) SLANTILE_INLINE_LAMBDA {
        const Vec bias = V::load(epilogue.bias + col);
        if constexpr (!kScales) return V::add(V::load(F32{}, sums + col * F32::kSize), bias);
        const Vec sum = __builtin_convertvector(load_ints<V>(sums + col * F32::kSize), Vec);
        return V::fma(row_scale * V::load(epilogue.col_scales + col), sum, bias);
      };
      std::byte* line = out.data + row * out.row_stride;
      for (int64_t col = 0; col < vector_cols; col += V::kLanes) {
        V::store(format, line + col * Format::kSize, result(col));
      }
      for (int64_t col = vector_cols; col < out.cols; col += V::kLanes) {
        scatter<V>(format, line + col * out.col_stride, out.col_stride,
                   smaller(V::kLanes, out.cols - col), result(col));
      }
    }
  });
}

/// The microkernel's steps and nothing else. Each chain starts elsewhere, or they would be merged.
template <class V>
static double count_products(int64_t rounds, int32_t one) {
  constexpr int kChains = V::kCodeRows * V::kCodeVectors;
  const typename V::Ints ones = splat<V>(one * 0x01010101);
  typename V::Ints chains[kChains];
  SLANTILE_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = splat<V>(i);
  for (int64_t round = 0; round < rounds; ++round) {
    SLANTILE_UNROLL
    for (auto& chain : chains) {
      if constexpr (DotsSquares<V>) {
        chain = V::dot_square(chain, ones, ones);
      } else {
        chain = V::dot(chain, ones, ones);
      }
    }
  }
  typename V::Ints gains{};
  SLANTILE_UNROLL
  for (int i = 0; i < kChains; ++i) gains += V::total(chains[i]) - i;
  double total = 0;
  for (int lane = 0; lane < V::kLanes; ++lane) total += gains[lane];
  return total;
}

}  // namespace slantile::cpu
