// Integer products on AMX's tiles. Sums are exact, so a few rows can still use the vector gemv, and
// `a` is packed as that needs. A panel of `b` is signed bytes [even, odd][word][32][4]. With no
// zero point to cancel, integer sums go straight from the tiles to their totals.
#pragma once

#include "cpu/gemm/amx/tiles.hpp"
#include "cpu/gemm/int/gemv.hpp"

namespace slantile::cpu {

inline constexpr int64_t kTileWordBytes = kSquareSide * kWordBytes;

/// Up to here, unpacking the weights for the tiles costs more than multiplying them on vectors.
inline constexpr int64_t kAmxGemvRows = 12;

/// The weights of one step of a group of a strip, as signed bytes.
template <class V, QuantFormat kW>
SLANTILE_LOCAL typename V::Ints signed_weight_bytes(const std::byte* lines, int64_t step) {
  if constexpr (kBits<kW> == 4) {
    return V::lookup(kSignedBytes<kW>.of, step_codes<V, 4>(lines, step, 0));
  }
  if constexpr (kBits<kW> == 8) return step_codes<V, 8>(lines, step, 0);
  // Flipping the sign bit gives w + kSign. The sum is then w + 128, which carries into no other
  // byte.
  constexpr int32_t kSign = 1 << (kBits<kW> - 1);
  using Words = uint32_t __attribute__((vector_size(kStripLineBytes)));
  const auto raised = cast<Words>(step_codes<V, kBits<kW>>(lines, step, kSign));
  return cast<typename V::Ints>((raised + (128U - kSign) * 0x01010101U) ^ 0x80808080U);
}

template <class V, QuantFormat kW>
static void pack_amx_strip(const Strips& from, int64_t depth, int64_t col, std::byte* to) {
  static_assert(V::kLanes == kBlockWidth);
  to += col / kSquareSide * kSquareSide * kIntColBytes + col % kSquareSide * kWordBytes;
  const std::byte* const codes = from.codes;
  for (int64_t word = 0; word < depth; word += kGroupWords) {
    SLANTILE_UNROLL
    for (int64_t step = 0; step < kGroupSteps; ++step) {
      store_lanes(to + (step % 2 * kKcWords + word + step / 2) * kTileWordBytes,
                  signed_weight_bytes<V, kW>(codes + strip_bytes(kBits<kW>, word), step));
    }
  }
  if constexpr (kGrouped<kW>) {
    unpack_weight_scales<V>(from.scales, codes, depth / kGroupWords,
                            reinterpret_cast<float*>(to + kSquareSide * kPanelScalesOffset),
                            kSquareSide);
  }
}

/// Always a whole block of K: past the end, the zeros in `a` cancel whatever the panel holds.
template <class T>
static void ukernel_amx_int(const MicrokernelArgs& args) {
  multiply_block<T, SignedBytes>(args, sizeof(PackedIntRow), kIntColBytes,
                                 2 * kKcWords / kTileSide);
}

/// The exact sums of one group, for up to 16 rows of a panel, by way of two tiles.
template <class T, int kTile>
SLANTILE_LOCAL void sum_group(const PackedIntRow* a, const std::byte* b, int64_t group,
                              std::byte* to) {
  T::template zero<kTile>();
  T::template zero<kTile + 1>();
  for_constants<2>([&](auto half) SLANTILE_INLINE_LAMBDA {
    constexpr int kHalf = decltype(half)::value;
    const std::byte* weights = b + (kHalf * kKcWords + group * kGroupWords) * kTileWordBytes;
    T::template load<4 + kHalf>(
        reinterpret_cast<const std::byte*>(a->values[kHalf] + group * kGroupWords),
        sizeof(PackedIntRow));
    T::template load<6>(weights, kTileWordBytes);
    T::template multiply<kTile, 4 + kHalf, 6>(SignedBytes{});
    T::template load<7>(weights + kTileRowBytes, kTileWordBytes);
    T::template multiply<kTile + 1, 4 + kHalf, 7>(SignedBytes{});
  });
  T::template store<kTile>(to, kTileWordBytes);
  T::template store<kTile + 1>(to + kTileRowBytes, kTileWordBytes);
}

/// Vectors scale each two groups' sums while the tiles work on the next two.
template <class V, class T>
SLANTILE_LOCAL void multiply_grouped_rows(const PackedIntRow* a, int64_t rows, const std::byte* b,
                                          int64_t groups, float* totals, int64_t stride,
                                          LineFetcher<T>& fetcher) {
  using Vec = typename V::Vec;
  const auto* b_scales = reinterpret_cast<const float*>(b + kSquareSide * kPanelScalesOffset);
  alignas(kCacheLine) std::byte acc[4][kTileSide * kTileWordBytes];
  const auto add_scaled = [&](int64_t first, auto count) SLANTILE_INLINE_LAMBDA {
    constexpr int64_t kCount = decltype(count)::value;
    Vec of_b[2 * kCount];
    SLANTILE_UNROLL
    for (int64_t i = 0; i < 2 * kCount; ++i)
      of_b[i] = V::load(b_scales + (2 * first + i) * V::kLanes);
    const std::byte* exact = acc[first & 3];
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
  for (int64_t group = 0; group < groups + 2; group += 2) {
    if (group < groups) sum_group<T, 0>(a, b, group, acc[group & 3]);
    if (group + 1 < groups) sum_group<T, 2>(a, b, group + 1, acc[(group + 1) & 3]);
    fetcher.step();
    if (group == 0) continue;
    with_constant<2>(groups - (group - 2),
                     [&](auto count) SLANTILE_INLINE_LAMBDA { add_scaled(group - 2, count); });
  }
}

template <class V, class T>
static void ukernel_amx_grouped(const MicrokernelArgs& args) {
  const int64_t groups = args.depth / kGroupWords;
  const int64_t stride = args.acc_stride;
  const int64_t parts = ceil_div(args.rows, kTileSide) * ceil_div(args.cols, kSquareSide);
  LineFetcher<T> fetcher(args.ahead, parts * ceil_div(groups, 2));
  int64_t configured = 0;
  for (int64_t col = 0; col < args.cols; col += kSquareSide) {
    for (int64_t top = 0; top < args.rows; top += kTileSide) {
      const int64_t rows = smaller(kTileSide, args.rows - top);
      if (rows != configured) configure_tiles<T>(rows, rows, kTileSide, kTileSide, kGroupWords);
      configured = rows;
      float* totals = reinterpret_cast<float*>(args.acc) + top * stride + col;
      for (int64_t i = 0; args.first && i < 2 * rows; ++i) {
        V::store(totals + i / 2 * stride + i % 2 * V::kLanes, V::zero());
      }
      multiply_grouped_rows<V, T>(reinterpret_cast<const PackedIntRow*>(args.a) + top, rows,
                                  args.b + col * kIntColBytes, groups, totals, stride, fetcher);
    }
  }
  T::release();
}

template <class T>
static double count_amx_bytes(int64_t rounds, int32_t one) {
  return count_tile_products<T, SignedBytes>(rounds, one * 0x01010101);
}

/// V has `dot` with 32-bit accumulators.
template <class V, class T>
static consteval QuantKernels amx_int_kernels_over() {
  const auto kernels_for = []<QuantFormat kX, QuantFormat kW>() {
    return IntKernels{pack_int_row<V, kX, kW>, pack_amx_strip<V, kW>,
                      kGrouped<kW> ? ukernel_amx_grouped<V, T> : ukernel_amx_int<T>,
                      gemv_int<V, kW, chain_of<V, kX, kW>()>};
  };
  return int_table({.mr = kSquareSide, .nr = kSquareSide, .gemv_rows = kAmxGemvRows, .speedup = 8},
                   kernels_for, count_amx_bytes<T>);
}

}  // namespace slantile::cpu
