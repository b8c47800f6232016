#pragma once

#include <utility>

#include "cpu/rowwise/walk.hpp"
#include "cpu/simd/math_f64.hpp"

namespace slantile::cpu {

/// Lanes kFirst, kFirst + 2 and so on, of `low` followed by `high`.
template <int kFirst, class Vec, int... kLane>
SLANTILE_LOCAL Vec unzip(Vec low, Vec high, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(low, high, (kFirst + 2 * kLane)...);
}

/// The lanes of `even` and `odd` in turn: the first half of them, or the second.
template <int kHalf, class Vec, int... kLane>
SLANTILE_LOCAL Vec zip(Vec even, Vec odd, std::integer_sequence<int, kLane...> /*lanes*/) {
  constexpr int kLanes = sizeof...(kLane);
  return __builtin_shufflevector(even, odd,
                                 (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
}

template <class V>
SLANTILE_LOCAL void rotate(typename V::Vec& first, typename V::Vec& second, typename V::Vec cos,
                           typename V::Vec sin) {
  const auto turned = V::fma(first, cos, -(second * sin));
  second = V::fma(second, cos, first * sin);
  first = turned;
}

template <class V>
static void rope(const ConstMatrix& xs, const ConstMatrix& cosines, const ConstMatrix& sines,
                 const Matrix& outs, bool interleaved) {
  constexpr std::make_integer_sequence<int, V::kLanes> kLanes{};
  const int64_t pairs = cosines.cols;
  const RowLayout layout =
      layout_of(row_of(xs, 0), row_of(cosines, 0), row_of(sines, 0), row_of(outs, 0));
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    const ConstVector cos = row_of(cosines, row);
    const ConstVector sin = row_of(sines, row);
    const Vector out = row_of(outs, row);
    if (interleaved) {
      walk<V>(layout, 0, pairs, [&](auto at) SLANTILE_INLINE_LAMBDA {
        const auto low = at.doubled(0).load(x);
        const auto high = at.doubled(1).load(x);
        auto even = unzip<0>(low, high, kLanes);
        auto odd = unzip<1>(low, high, kLanes);
        rotate<V>(even, odd, at.load(cos), at.load(sin));
        at.doubled(0).store(out, zip<0>(even, odd, kLanes));
        at.doubled(1).store(out, zip<1>(even, odd, kLanes));
      });
    } else {
      walk<V>(layout, 0, pairs, [&](auto at) SLANTILE_INLINE_LAMBDA {
        auto first = at.load(x);
        auto second = at.load(columns_from(x, pairs));
        rotate<V>(first, second, at.load(cos), at.load(sin));
        at.store(out, first);
        at.store(columns_from(out, pairs), second);
      });
    }
    walk<V>(layout, 2 * pairs, x.size,
            [&](auto at) SLANTILE_INLINE_LAMBDA { at.store(out, at.load(x)); });
  }
}

template <class V>
static void rope_table(double position, const double* frequencies, double scale, const Vector& cos,
                       const Vector& sin) {
  constexpr int64_t kBlock = 64;
  for (int64_t block = 0; block < cos.size; block += kBlock) {
    const int64_t count = smaller(kBlock, cos.size - block);
    float cosines[kBlock] = {};
    float sines[kBlock] = {};
    for (int64_t i = 0; i < count; ++i) {
      const f64::SinCos both = f64::sin_cos(position * frequencies[block + i]);
      cosines[i] = static_cast<float>(both.cos * scale);
      sines[i] = static_cast<float>(both.sin * scale);
    }
    walk<V>(layout_of(cos, sin), block, block + count, [&](auto at) SLANTILE_INLINE_LAMBDA {
      at.store(cos, V::load(cosines + (at.index - block)));
      at.store(sin, V::load(sines + (at.index - block)));
    });
  }
}

}  // namespace slantile::cpu
