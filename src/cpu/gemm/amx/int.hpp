// Products of codes on tiles. Sums are exact, so a few rows can still use the vector stream kernel,
// and `a` is packed as that needs. A panel of `b` is signed bytes [even, odd][word][32][4]: with no
// bias to cancel, integer sums go straight from the tiles to their totals.
#pragma once

#include "cpu/gemm/amx/tiles.hpp"
#include "cpu/gemm/int/ukernel.hpp"

namespace slantile::cpu {

inline constexpr int64_t kTileWordBytes = kSquareSide * kWordBytes;

template <class V, bool kMx>
static void pack_tile_strip(const Strips& from, int64_t depth, int64_t col, std::byte* to) {
  static_assert(V::kLanes == kBlockWidth);
  to += col / kSquareSide * kSquareSide * kCodeColBytes + col % kSquareSide * kWordBytes;
  const std::byte* const codes = from.codes;
  _Pragma("GCC unroll 2") for (int64_t word = 0; word < depth; ++word) {
    const typename V::Ints words = load_ints<V>(codes + word * kVectorBytes<V>);
    SLANTILE_UNROLL
    for (int64_t half = 0; half < 2; ++half) {
      store_lanes(to + (half * kCodeBlock + word) * kTileWordBytes,
                  V::lookup(kMx ? kMxValues : kInt4Values, nibbles<V>(words, half)));
    }
  }
  if constexpr (kMx) {
    widen_weight_scales<V>(from.scales, codes, depth / kMxWords,
                           reinterpret_cast<float*>(to + kSquareSide * kCodeColScales),
                           kSquareSide);
  }
}

/// Always a whole block of K: past the end, the zeros in `a` cancel whatever the panel holds.
template <class T>
static void multiply_int_tiles(const BlockProduct& product) {
  multiply_block<T, SignedBytes>(product, sizeof(CodeRow), kCodeColBytes,
                                 2 * kCodeBlock / kTileSide);
}

/// The exact sums of one MXFP4 block, for up to 16 rows of a panel, by way of two tiles.
template <class T, int kTile>
SLANTILE_LOCAL void sum_mx_block(const CodeRow* a, const std::byte* b, int64_t block,
                                 std::byte* to) {
  T::template zero<kTile>();
  T::template zero<kTile + 1>();
  for_constants<2>([&](auto half) SLANTILE_INLINE_LAMBDA {
    constexpr int kHalf = decltype(half)::value;
    const std::byte* weights = b + (kHalf * kCodeBlock + block * kMxWords) * kTileWordBytes;
    T::template load<4 + kHalf>(
        reinterpret_cast<const std::byte*>(a->values[kHalf] + block * kMxWords), sizeof(CodeRow));
    T::template load<6>(weights, kTileWordBytes);
    T::template multiply<kTile, 4 + kHalf, 6>(SignedBytes{});
    T::template load<7>(weights + kTileRowBytes, kTileWordBytes);
    T::template multiply<kTile + 1, 4 + kHalf, 7>(SignedBytes{});
  });
  T::template store<kTile>(to, kTileWordBytes);
  T::template store<kTile + 1>(to + kTileRowBytes, kTileWordBytes);
}

/// Vectors scale each two blocks' sums while the tiles work on the next two.
template <class V, class T>
SLANTILE_LOCAL void multiply_mx_rows(const CodeRow* a, int64_t rows, const std::byte* b,
                                     int64_t blocks, float* totals, int64_t stride,
                                     LineFetcher<T>& fetcher) {
  using Vec = typename V::Vec;
  const auto* b_scales = reinterpret_cast<const float*>(b + kSquareSide * kCodeColScales);
  alignas(kCacheLine) std::byte sums[4][kTileSide * kTileWordBytes];
  const auto add_scaled = [&](int64_t first, auto count) SLANTILE_INLINE_LAMBDA {
    constexpr int64_t kCount = decltype(count)::value;
    Vec of_b[2 * kCount];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < 2 * kCount; ++i)
      of_b[i] = V::load(b_scales + (2 * first + i) * V::kLanes);
    const std::byte* exact = sums[first & 3];
    for (int64_t row = 0; row < rows; ++row, exact += kTileWordBytes) {
      float* line = totals + row * stride;
      Vec total[2] = {V::load(line), V::load(line + V::kLanes)};
      SLANTILE_UNROLL
      for (int64_t i = 0; i < 2 * kCount; ++i) {
        const auto sum =
            load_ints<V>(exact + i / 2 * kTileSide * kTileWordBytes + i % 2 * kTileRowBytes);
        const Vec scale = V::broadcast(a[row].scales[first + i / 2]) * of_b[i];
        total[i % 2] = V::fma(__builtin_convertvector(sum, Vec), scale, total[i % 2]);
      }
      V::store(line, total[0]);
      V::store(line + V::kLanes, total[1]);
    }
  };
  for (int64_t block = 0; block < blocks + 2; block += 2) {
    if (block < blocks) sum_mx_block<T, 0>(a, b, block, sums[block & 3]);
    if (block + 1 < blocks) sum_mx_block<T, 2>(a, b, block + 1, sums[(block + 1) & 3]);
    fetcher.step();
    if (block == 0) continue;
    with_constant<2>(blocks - (block - 2),
                     [&](auto count) SLANTILE_INLINE_LAMBDA { add_scaled(block - 2, count); });
  }
}

template <class V, class T>
static void multiply_mx_tiles(const BlockProduct& product) {
  const int64_t blocks = product.depth / kMxWords;
  const int64_t stride = product.sums_stride;
  const int64_t parts = ceil_div(product.rows, kTileSide) * ceil_div(product.cols, kSquareSide);
  LineFetcher<T> fetcher(product.ahead, parts * ceil_div(blocks, 2));
  int64_t configured = 0;
  for (int64_t col = 0; col < product.cols; col += kSquareSide) {
    for (int64_t top = 0; top < product.rows; top += kTileSide) {
      const int64_t rows = smaller(kTileSide, product.rows - top);
      if (rows != configured) configure_tiles<T>(rows, rows, kTileSide, kTileSide, kMxWords);
      configured = rows;
      float* totals = reinterpret_cast<float*>(product.sums) + top * stride + col;
      for (int64_t i = 0; product.first && i < 2 * rows; ++i) {
        V::store(totals + i / 2 * stride + i % 2 * V::kLanes, V::zero());
      }
      multiply_mx_rows<V, T>(reinterpret_cast<const CodeRow*>(product.a) + top, rows,
                             product.b + col * kCodeColBytes, blocks, totals, stride, fetcher);
    }
  }
  T::release();
}

template <class T>
static double count_tile_bytes(int64_t rounds, int32_t one) {
  return count_tile_products<T, SignedBytes>(rounds, one * 0x01010101);
}

/// V has `dot` with 32-bit sums.
template <class V, class T>
static constexpr QuantKernels tile_code_kernels_over() {
  const auto of_integers = [](auto pack_a) {
    return CodeKernels{pack_a, pack_tile_strip<V, false>, multiply_int_tiles<T>,
                       stream_codes<V, QuantFormat::int4>, finish_codes<V, true>};
  };
  return {.tile_rows = kSquareSide,
          .panel_cols = kSquareSide,
          .stream_rows = V::kCodeStreamRows,
          .by_format = {of_integers(pack_code_row<V, QuantFormat::int4>),
                        of_integers(pack_code_row<V, QuantFormat::int8>),
                        {pack_code_row<V, QuantFormat::mxfp4>, pack_tile_strip<V, true>,
                         multiply_mx_tiles<V, T>, stream_codes<V, QuantFormat::mxfp4>,
                         finish_codes<V, false>}},
          .count_products = count_tile_bytes<T>,
          .speedup = 8};
}

}  // namespace slantile::cpu
