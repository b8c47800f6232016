#pragma once

#include "cpu/rowwise/walk.hpp"

namespace slantile::cpu {

template <class V, Activation kFunction>
[[gnu::noinline]] static void activate_rows(const ConstMatrix& xs, const ConstMatrix* ups,
                                            const Matrix& outs) {
  const bool gated = ups != nullptr;
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    const ConstVector up = gated ? row_of(*ups, row) : x;
    const Vector out = row_of(outs, row);
    walk<V>(layout_of(x, up, out), 0, x.size, [&](auto at) SLANTILE_INLINE_LAMBDA {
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
