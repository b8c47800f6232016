#pragma once

#include "cpu/rowwise/kernels.hpp"
#include "cpu/rowwise/walk.hpp"

namespace slantile::cpu {

/// Writes normalised(x) * (weight + offset) + bias.
template <class V, class Normalised>
SLANTILE_LOCAL void write_norm(const ConstVector& x, const Vector& out, const NormArgs& args,
                               const Normalised& normalised) {
  const bool has_weight = args.weight != nullptr;
  const bool has_bias = args.bias != nullptr;
  const ConstVector weight = has_weight ? *args.weight : x;
  const ConstVector bias = has_bias ? *args.bias : x;
  const float offset = args.weight_offset;
  walk<V>(layout_of(x, out, weight, bias), 0, x.size, [&](auto at) SLANTILE_INLINE_LAMBDA {
    const auto value = normalised(at.load(x));
    const auto factor = has_weight ? at.load(weight) + offset : V::broadcast(1);
    at.store(out, has_bias ? V::fma(value, factor, at.load(bias)) : value * factor);
  });
}

SLANTILE_LOCAL float inverse_root(double mean_square, float eps) {
  return static_cast<float>(1 / __builtin_sqrt(mean_square + eps));
}

template <class V>
static void rms_norm(const ConstMatrix& xs, const Matrix& outs, const NormArgs& args) {
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    double squares[1];
    sum_row<V>(layout_of(x), x.size, squares, [&](auto at, auto& chains) SLANTILE_INLINE_LAMBDA {
      const auto value = at.load(x);
      chains[0] = V::fma(value, value, chains[0]);
    });
    const float scale = inverse_root(squares[0] / static_cast<double>(x.size), args.eps);
    write_norm<V>(x, row_of(outs, row), args,
                  [&](auto value) SLANTILE_INLINE_LAMBDA { return value * scale; });
  }
}

/// The variance is that of the differences from a first estimate of the mean, and their own mean
/// corrects the estimate. So a mean far larger than the spread costs no digits.
template <class V>
static void layer_norm(const ConstMatrix& xs, const Matrix& outs, const NormArgs& args) {
  const auto count = static_cast<double>(xs.cols);
  for (int64_t row = 0; row < xs.rows; ++row) {
    const ConstVector x = row_of(xs, row);
    double total[1];
    sum_row<V>(layout_of(x), x.size, total,
               [&](auto at, auto& chains) SLANTILE_INLINE_LAMBDA { chains[0] += at.load(x); });
    const auto estimate = static_cast<float>(total[0] / count);

    double moments[2];
    sum_row<V>(layout_of(x), x.size, moments, [&](auto at, auto& chains) SLANTILE_INLINE_LAMBDA {
      const auto difference = at.pad(at.load(x) - estimate, 0);
      chains[0] += difference;
      chains[1] = V::fma(difference, difference, chains[1]);
    });
    const double residual = moments[0] / count;
    const double variance = moments[1] / count - residual * residual;
    const float scale = inverse_root(variance < 0 ? 0 : variance, args.eps);
    const auto correction = static_cast<float>(residual);
    write_norm<V>(x, row_of(outs, row), args, [&](auto value) SLANTILE_INLINE_LAMBDA {
      return (value - estimate - correction) * scale;
    });
  }
}

}  // namespace slantile::cpu
