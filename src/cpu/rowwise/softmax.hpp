#pragma once

#include "cpu/rowwise/walk.hpp"
#include "cpu/simd/math_f64.hpp"

namespace slantile::cpu {

/// It passes over a NaN, which reaches the results through the sum instead.
template <class V>
static float largest_of(const ConstVector x) {
  constexpr float kLeast = -__builtin_inff();
  auto most = V::broadcast(kLeast);
  // Each block has a chain of comparisons of its own, so that the chains overlap in time.
  constexpr int64_t kBlock = 8 * V::kLanes;
  for (int64_t block = 0; block < x.size; block += kBlock) {
    auto chain = V::broadcast(kLeast);
    walk<V>(layout_of(x), block, smaller(block + kBlock, x.size),
            [&](auto at) SLANTILE_INLINE_LAMBDA {
              const auto value = at.pad(at.load(x), kLeast);
              chain = value > chain ? value : chain;
            });
    most = chain > most ? chain : most;
  }
  float lanes[V::kLanes];
  V::store(lanes, most);
  SLANTILE_UNROLL
  for (int half = V::kLanes / 2; half >= 1; half /= 2) {
    for (int j = 0; j < half; ++j)
      lanes[j] = lanes[j + half] > lanes[j] ? lanes[j + half] : lanes[j];
  }
  return lanes[0];
}

/// The sum of exp(x - largest). With kKeep, its terms are also written to `out`.
template <class V, bool kKeep>
static double sum_of_exps(const ConstVector x, float largest, const Vector out) {
  double total[1];
  sum_row<V>(kKeep ? layout_of(x, out) : layout_of(x), x.size, total,
             [&](auto at, auto& chains) SLANTILE_INLINE_LAMBDA {
               const auto term = math::exp_nonpositive<V>(at.load(x) - largest);
               if (kKeep) at.store(out, term);
               chains[0] += at.pad(term, 0);
             });
  return total[0];
}

/// The terms wait for their sum in an f32 output, or else on the stack. Those of a long row with a
/// 16-bit output are computed twice.
template <class V>
static void softmax(const ConstMatrix& xs, const Matrix& outs) {
  constexpr int64_t kMostOnStack = 4096;
  alignas(kCacheLine) std::byte room[kMostOnStack * F32::kSize];
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    const Vector out = row_of(outs, row);
    const float largest = largest_of<V>(x);
    const bool on_stack = x.size <= kMostOnStack && layout_of(out) != RowLayout::contiguous_f32;
    if (on_stack || out.dtype == DType::f32) {
      const Vector terms = on_stack ? Vector{room, DType::f32, x.size, F32::kSize} : out;
      const auto scale = static_cast<float>(1 / sum_of_exps<V, true>(x, largest, terms));
      walk<V>(layout_of(out), 0, x.size, [&](auto at) SLANTILE_INLINE_LAMBDA {
        at.store(out, at.load(as_input(terms)) * scale);
      });
    } else {
      const auto scale = static_cast<float>(1 / sum_of_exps<V, false>(x, largest, out));
      walk<V>(layout_of(x, out), 0, x.size, [&](auto at) SLANTILE_INLINE_LAMBDA {
        at.store(out, math::exp_nonpositive<V>(at.load(x) - largest) * scale);
      });
    }
  }
}

template <class V>
static void log_softmax(const ConstMatrix& xs, const Matrix& outs) {
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    const Vector out = row_of(outs, row);
    const float largest = largest_of<V>(x);
    const auto log_sum = static_cast<float>(f64::log(sum_of_exps<V, false>(x, largest, out)));
    walk<V>(layout_of(x, out), 0, x.size,
            [&](auto at) SLANTILE_INLINE_LAMBDA { at.store(out, at.load(x) - largest - log_sum); });
  }
}

}  // namespace slantile::cpu
