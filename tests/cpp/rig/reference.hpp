// What the operators should give, in plain scalar code that shares nothing with the library.
#pragma once

#include <optional>

#include "rig/values.hpp"

namespace slantile::rig {

struct Epilogue {
  DType out_type = DType::f32;
  float alpha = 1;
  float beta = 0;
  std::optional<Values> bias;  ///< one row
  Values out;                  ///< before the call; needed unless beta is 0
  DType a_type = DType::bf16;  ///< bf16 flushes denormals, and AMX has its own order for it
};

/// Whether bf16 products flush denormals, as on every CPU. The CUDA back end keeps them.
inline bool bf16_flushes = true;

/// The promised bits of alpha * (a @ b) + bias + beta * out, in the family that is in use.
Values reference_matmul(const Values& a, const Values& b, const Epilogue& epilogue = {});

/// Whether `got` is the float64 result, up to the worst case of f32 sums and one final rounding.
testing::AssertionResult close_to_float64(const Values& got, const Values& a, const Values& b,
                                          const Epilogue& epilogue = {});

/// Whether `got` is the float64 sum of x * y, within 1e-6 of the sum of their magnitudes.
testing::AssertionResult close_to_float64_dot(float got, const Values& x, const Values& y);

}  // namespace slantile::rig
