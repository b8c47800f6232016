#pragma once

#include "cpu/rowwise/walk.hpp"

namespace slantile::cpu {

/// An activation is one long chain of dependent instructions. This many are computed side by side,
/// since a processor does not look far enough ahead to overlap them by itself.
inline constexpr int kSideBySide = 4;

template <class V, Activation kFunction>
[[gnu::noinline]] static void activate_rows(const ConstMatrix& xs, const ConstMatrix* ups,
                                            const Matrix& outs) {
  const bool gated = ups != nullptr;
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    const ConstVector up = gated ? row_of(*ups, row) : x;
    const Vector out = row_of(outs, row);
    const RowLayout layout = layout_of(x, up, out);
    constexpr int64_t kGroup = kSideBySide * V::kLanes;
    int64_t done = 0;
    for (; layout != RowLayout::strided && done + kGroup <= x.size; done += kGroup) {
      const auto at = [&](int i) { return WholeCursor<V, false>{done + i * V::kLanes}; };
      typename V::Vec values[kSideBySide];
      SLANTILE_UNROLL
      for (int i = 0; i < kSideBySide; ++i) values[i] = at(i).load(x);
      SLANTILE_UNROLL
      for (auto& value : values) value = math::activate<V, kFunction>(value);
      if (gated) {
        SLANTILE_UNROLL
        for (int i = 0; i < kSideBySide; ++i) values[i] *= at(i).load(up);
      }
      SLANTILE_UNROLL
      for (int i = 0; i < kSideBySide; ++i) at(i).store(out, values[i]);
    }
    walk<V>(layout, done, x.size, [&](auto at) SLANTILE_INLINE_LAMBDA {
      const auto value = math::activate<V, kFunction>(at.load(x));
      at.store(out, gated ? value * at.load(up) : value);
    });
  }
}

template <class V>
static void activate(Activation function, const ConstMatrix& x, const ConstMatrix* up,
                     const Matrix& out) {
  math::with_activation(function,
                        [&](auto constant) { activate_rows<V, constant.value>(x, up, out); });
}

}  // namespace slantile::cpu
