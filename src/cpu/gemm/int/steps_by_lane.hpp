// kGroupWords words of an integer product, on vectors of four lanes whose dot products can pick a
// lane or multiply two rows by two columns. One load then brings the even, or the odd, elements of
// all those words of a row of `a`.
#pragma once

#include "cpu/gemm/int/pack.hpp"

namespace slantile::cpu {

/// The vector `v` of the even (0) or odd (1) elements of a word of a panel.
template <class V>
SLANTILE_LOCAL typename V::Ints panel_vector(const std::byte* panel, int64_t word, int64_t half,
                                             int64_t v) {
  return load_ints<V>(panel + ((2 * word + half) * V::kIntNrVectors + v) * kVectorBytes<V>);
}

template <class V, size_t kRows, size_t kVectors>
SLANTILE_LOCAL void add_by_elements(const PackedIntRow* a, int64_t first, const std::byte* weights,
                                    typename V::Ints (&acc)[kRows][kVectors]) {
  static_assert(V::kLanes == kGroupWords);
  SLANTILE_UNROLL
  for (int64_t half = 0; half < 2; ++half) {
    typename V::Ints of_a[kRows];
    SLANTILE_UNROLL
    for (size_t row = 0; row < kRows; ++row) of_a[row] = load_ints<V>(a[row].values[half] + first);
    for_constants<kGroupWords>([&](auto word) SLANTILE_INLINE_LAMBDA {
      constexpr int kWord = decltype(word)::value;
      SLANTILE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        const typename V::Ints of_b = panel_vector<V>(weights, kWord, half, v);
        SLANTILE_UNROLL
        for (size_t row = 0; row < kRows; ++row) {
          acc[row][v] = V::template dot_lane<kWord>(acc[row][v], of_b, of_a[row]);
        }
      }
    });
  }
}

/// The same from packed weights in place, which `weights(step, v)` unpacks.
template <class V, class Weights, size_t kRows, size_t kVectors>
SLANTILE_LOCAL void gemv_by_elements(const PackedIntRow* a, int64_t first, const Weights& weights,
                                     typename V::Ints (&acc)[kRows][kVectors]) {
  typename V::Ints of_a[2][kRows];
  SLANTILE_UNROLL
  for (size_t i = 0; i < 2 * kRows; ++i) {
    of_a[i % 2][i / 2] = load_ints<V>(a[i / 2].values[i % 2] + first);
  }
  for_constants<kGroupWords>([&](auto word) SLANTILE_INLINE_LAMBDA {
    constexpr int kWord = decltype(word)::value;
    SLANTILE_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      SLANTILE_UNROLL
      for (int64_t half = 0; half < 2; ++half) {
        const typename V::Ints of_b = weights(2 * kWord + half, v);
        SLANTILE_UNROLL
        for (size_t row = 0; row < kRows; ++row) {
          acc[row][v] = V::template dot_lane<kWord>(acc[row][v], of_b, of_a[half][row]);
        }
      }
    }
  });
}

/// The early (0) or the late (1) halves of `x` and `y`.
template <class Ints>
SLANTILE_LOCAL Ints halves_of(Ints x, Ints y, size_t which) {
  using Halves = int64_t __attribute__((vector_size(16)));
  const auto left = cast<Halves>(x);
  const auto right = cast<Halves>(y);
  return cast<Ints>(which == 0 ? __builtin_shufflevector(left, right, 0, 2)
                               : __builtin_shufflevector(left, right, 1, 3));
}

/// Two rows of four columns become two squares of 2 x 2, and back. An odd row pairs with itself.
template <size_t kRows, class Ints, size_t kHeld, size_t kVectors>
SLANTILE_LOCAL void swap_rows_and_squares(Ints (&acc)[kHeld][kVectors]) {
  SLANTILE_UNROLL
  for (size_t row = 0; row < kRows; row += 2) {
    SLANTILE_UNROLL
    for (size_t v = 0; v < kVectors; ++v) {
      const Ints upper = acc[row][v];
      const Ints lower = acc[smaller(row + 1, kRows - 1)][v];
      acc[row][v] = halves_of(upper, lower, 0);
      acc[row + 1][v] = halves_of(upper, lower, 1);
    }
  }
}

template <class V, size_t kRows, size_t kHeld, size_t kVectors>
SLANTILE_LOCAL void add_squares(const PackedIntRow* a, int64_t first, const std::byte* weights,
                                typename V::Ints (&acc)[kHeld][kVectors]) {
  using Ints = typename V::Ints;
  SLANTILE_UNROLL
  for (int64_t half = 0; half < 2; ++half) {
    Ints of_a[kHeld / 2][2];
    SLANTILE_UNROLL
    for (size_t row = 0; row < kRows; row += 2) {
      const Ints upper = load_ints<V>(a[row].values[half] + first);
      const Ints lower = load_ints<V>(a[smaller(row + 1, kRows - 1)].values[half] + first);
      of_a[row / 2][0] = halves_of(upper, lower, 0);
      of_a[row / 2][1] = halves_of(upper, lower, 1);
    }
    SLANTILE_UNROLL
    for (size_t word = 0; word < kGroupWords; ++word) {
      SLANTILE_UNROLL
      for (size_t v = 0; v < kVectors; ++v) {
        const Ints of_b = panel_vector<V>(weights, word, half, v);
        SLANTILE_UNROLL
        for (size_t row = 0; row < kRows; row += 2) {
          Ints& square = acc[row + word % 2][v];
          square = V::dot_square(square, of_b, of_a[row / 2][word / 2]);
        }
      }
    }
  }
}

}  // namespace slantile::cpu
