// Products on AMX's eight tiles, each of up to 16 rows of 64 bytes. A square of up to 32 x 32
// accumulators is in tiles 0 to 3, its rows of `a` in 4 and 5, and its columns of `b` in 6 and 7.
//
// Each kernel configures the tiles and releases them, so that it can share a thread with other
// users of AMX, and an idle core can sleep. The instructions come from a trait T:
//   configure(config), release()
//   zero<t>(), load<t>(p, stride), load_once<t>(p, stride), store<t>(p, stride)
//   multiply<acc, a, b>(format)    of pairs of Bf16, or of fours of SignedBytes
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

struct SignedBytes {};

inline constexpr int64_t kTileSide = 16;
inline constexpr int64_t kSquareSide = 2 * kTileSide;
inline constexpr int64_t kTileRowBytes = 64;

/// The operand of ldtilecfg.
struct alignas(64) TileConfig {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

/// `lower` and `right` may be 0. `depth` counts 32-bit words.
template <class T>
[[gnu::noinline]] static void configure_tiles(int64_t upper, int64_t lower, int64_t left,
                                              int64_t right, int64_t depth) {
  const int64_t shapes[8][2] = {{upper, left},  {upper, right}, {lower, left}, {lower, right},
                                {upper, depth}, {lower, depth}, {depth, left}, {depth, right}};
  TileConfig config{.palette = 1};
  SLANTILE_UNROLL
  for (int tile = 0; tile < 8; ++tile) {
    const auto [rows, words] = shapes[tile];
    config.rows[tile] = static_cast<uint8_t>(words > 0 ? rows : 0);
    config.row_bytes[tile] = static_cast<uint16_t>(rows > 0 ? 4 * words : 0);
  }
  T::configure(config);
}

/// Sizes the tiles to the square exactly, so that they touch no memory beyond its edges.
template <class T>
SLANTILE_LOCAL void configure_square(int64_t rows, int64_t cols) {
  const int64_t upper = smaller(rows, kTileSide);
  const int64_t left = smaller(cols, kTileSide);
  configure_tiles<T>(upper, rows - upper, left, cols - left, kTileSide);
}

/// acc = (or +=) a @ b. Strides count bytes, and a step is 16 words of K.
struct Square {
  const std::byte* a;
  int64_t a_stride;
  const std::byte* b;
  int64_t b_stride;
  std::byte* acc;
  int64_t acc_stride;
  int64_t steps;
  bool first;
};

/// `after_step(square, step)` runs while the matrix unit is busy.
template <class T, class Format, bool kTall, bool kWide, class AfterStep>
SLANTILE_LOCAL void multiply_square(const Square square, const AfterStep& after_step) {
  const auto for_each_acc = [&](const auto& visit) SLANTILE_INLINE_LAMBDA {
    for_constants<4>([&](auto tile) SLANTILE_INLINE_LAMBDA {
      constexpr int kTile = decltype(tile)::value;
      if constexpr ((kTall || kTile < 2) && (kWide || kTile % 2 == 0)) {
        visit(tile,
              square.acc + kTile / 2 * kTileSide * square.acc_stride + kTile % 2 * kTileRowBytes);
      }
    });
  };
  for_each_acc([&](auto tile, const std::byte* acc) SLANTILE_INLINE_LAMBDA {
    if (square.first) return T::template zero<decltype(tile)::value>();
    T::template load_once<decltype(tile)::value>(acc, square.acc_stride);
  });
  // Tiles are not renamed, so each load comes as long as it can after the last use of its tile.
  SLANTILE_NO_UNROLL
  for (int64_t step = 0; step < square.steps; ++step) {
    const std::byte* a = square.a + step * kTileRowBytes;
    const std::byte* b = square.b + step * kTileSide * square.b_stride;
    T::template load_once<4>(a, square.a_stride);
    T::template load<6>(b, square.b_stride);
    T::template multiply<0, 4, 6>(Format{});
    if constexpr (kWide) {
      T::template load<7>(b + kTileRowBytes, square.b_stride);
      T::template multiply<1, 4, 7>(Format{});
    }
    if constexpr (kTall) {
      T::template load_once<5>(a + kTileSide * square.a_stride, square.a_stride);
      T::template multiply<2, 5, 6>(Format{});
      if constexpr (kWide) T::template multiply<3, 5, 7>(Format{});
    }
    after_step(square, step);
  }
  for_each_acc([&](auto tile, std::byte* acc) SLANTILE_INLINE_LAMBDA {
    T::template store<decltype(tile)::value>(acc, square.acc_stride);
  });
}

/// Every square of rows x cols accumulators, of which `corner` is the first. Those of one size go
/// together, since a change of size stalls the unit. Panels of `b` are `panel_stride` bytes apart.
template <class T, class Format, class AfterStep>
SLANTILE_LOCAL void multiply_squares(const Square corner, int64_t rows, int64_t cols,
                                     int64_t panel_stride, const AfterStep& after_step) {
  for (int64_t left = 0; left < cols;) {
    const int64_t width = smaller(cols - left, kSquareSide);
    const int64_t right = width < kSquareSide ? cols : cols - cols % kSquareSide;
    for (int64_t top = 0; top < rows;) {
      const int64_t height = smaller(rows - top, kSquareSide);
      const int64_t bottom = height < kSquareSide ? rows : rows - rows % kSquareSide;
      configure_square<T>(height, width);
      const int64_t kind = 1 + (height > kTileSide ? 2 : 0) + (width > kTileSide ? 1 : 0);
      with_constant<4>(kind, [&](auto constant) SLANTILE_INLINE_LAMBDA {
        constexpr int kKind = decltype(constant)::value - 1;
        for (int64_t col = left; col < right; col += kSquareSide) {
          for (int64_t row = top; row < bottom; row += kSquareSide) {
            Square square = corner;
            square.a += row * corner.a_stride;
            square.b += col / kSquareSide * panel_stride;
            square.acc += row * corner.acc_stride + col * F32::kSize;
            multiply_square<T, Format, kKind / 2 != 0, kKind % 2 != 0>(square, after_step);
          }
        }
      });
      top = bottom;
    }
    left = right;
  }
  T::release();
}

/// Spreads the driver's lines over the steps of a block. They go to L2: `b`'s panel fills L1.
template <class T>
class LineFetcher {
 public:
  LineFetcher(const Lookahead& ahead, int64_t steps) : ahead_(ahead) {
    constexpr int64_t kMostInFlight = 16;
    for (const Lookahead* part = &ahead; part != nullptr; part = part->next) each_ += part->count;
    each_ = smaller(ceil_div(each_, steps), kMostInFlight);
  }

  [[gnu::always_inline]] void step() {
    while (ahead_.count == 0 && ahead_.next != nullptr) ahead_ = *ahead_.next;
    const int64_t lines = smaller(each_, ahead_.count);
    for (int64_t line = 0; line < lines; ++line) {
      prefetch_to_l2(ahead_.base + static_cast<uintptr_t>(ahead_.offsets[line]));
    }
    ahead_.offsets += lines;
    ahead_.count -= lines;
  }

 private:
  Lookahead ahead_;
  int64_t each_ = 0;
};

/// The microkernel: a panel of `b` stays in L1 while the rows of `a` pass it from L2.
template <class T, class Format>
SLANTILE_LOCAL void multiply_block(const MicrokernelArgs& args, int64_t a_row_bytes,
                                   int64_t b_col_bytes, int64_t steps) {
  const int64_t stride = args.acc_stride * F32::kSize;
  const int64_t squares = ceil_div(args.rows, kSquareSide) * ceil_div(args.cols, kSquareSide);
  LineFetcher<T> fetcher(args.ahead, squares * steps);
  const auto fetch = [&](const Square& square, int64_t step) SLANTILE_INLINE_LAMBDA {
    fetcher.step();
    // The accumulators of the square below may have left L2 since the last pass over K.
    constexpr int64_t kRowsAtOnce = 4;
    if (step >= kSquareSide / kRowsAtOnce) return;
    SLANTILE_UNROLL
    for (int64_t line = 0; line < 2 * kRowsAtOnce; ++line) {
      const int64_t row = kSquareSide + step * kRowsAtOnce + line / 2;
      prefetch_to_l2(reinterpret_cast<uintptr_t>(square.acc) +
                     static_cast<uintptr_t>(row * stride + line % 2 * kCacheLine));
    }
  };
  multiply_squares<T, Format>(
      {args.a, a_row_bytes, args.b, kSquareSide * F32::kSize, args.acc, stride, steps, args.first},
      args.rows, round_up(args.cols, kTileSide), kSquareSide * b_col_bytes, fetch);
}

/// Multiplies tiles full of the word `one`, `rounds` times. Returns the total of the sums.
template <class T, class Format, class Sum>
SLANTILE_LOCAL double count_tile_products(int64_t rounds, Sum one) {
  alignas(kCacheLine) Sum words[kTileSide * kTileSide];
  for (Sum& word : words) word = one;
  auto* const tile_data = reinterpret_cast<std::byte*>(words);
  configure_square<T>(kSquareSide, kSquareSide);
  for_constants<4>([&](auto tile) SLANTILE_INLINE_LAMBDA {
    T::template load<4 + decltype(tile)::value>(tile_data, kTileRowBytes);
  });
  for (int64_t round = 0; round < rounds; ++round) {
    for_constants<4>([](auto tile) SLANTILE_INLINE_LAMBDA {
      constexpr int kTile = decltype(tile)::value;
      T::template multiply<kTile, 4 + kTile / 2, 6 + kTile % 2>(Format{});
    });
  }
  double total = 0;
  for_constants<4>([&](auto tile) SLANTILE_INLINE_LAMBDA {
    T::template store<decltype(tile)::value>(tile_data, kTileRowBytes);
    for (const Sum word : words) total += word;
  });
  T::release();
  return total;
}

}  // namespace slantile::cpu
