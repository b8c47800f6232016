// What the tests of activations and of the other row-wise operators share.
#pragma once

#include <algorithm>
#include <cmath>

#include "rig/rig.hpp"

namespace slantile::rig {

inline constexpr std::array kActivations{
    Activation::none,       Activation::silu, Activation::gelu,    Activation::gelu_tanh,
    Activation::quick_gelu, Activation::relu, Activation::sigmoid, Activation::tanh};

/// Whether `got` is within `ulps` of f32, at the size of `expected` or else of `floor`.
inline testing::AssertionResult near(float got, double expected, double ulps, double floor = 0) {
  const double unit = spacing(DType::f32, std::max({std::abs(expected), floor, 0x1p-126}));
  if (std::abs(got - expected) <= ulps * unit) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << got << " is " << std::abs(got - expected) / unit << " ulp from " << expected;
}

inline Values row_of(std::initializer_list<float> numbers) {
  Values row(1, std::ssize(numbers));
  row.data = numbers;
  return row;
}

/// The f32 result of `call(x, out)`, with x in f32.
template <class Call>
Values result_of(const Values& x, const Call& call) {
  const Output out(x.rows, x.cols);
  call(Input(x, DType::f32).view(), out.view());
  return out.values();
}

}  // namespace slantile::rig
