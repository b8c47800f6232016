#pragma once

#include <cstdint>

namespace slantile {

/// A function of each element, computed in f32.
enum class Activation : uint8_t {
  none,        ///< x
  silu,        ///< x * sigmoid(x)
  gelu,        ///< x * (1 + erf(x / sqrt(2))) / 2
  gelu_tanh,   ///< x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2
  quick_gelu,  ///< x * sigmoid(1.702 * x)
  relu,        ///< max(x, 0)
  sigmoid,     ///< 1 / (1 + exp(-x))
  tanh,
};

}  // namespace slantile
