// The epilogue kernel, which turns finished accumulators into outputs. EpilogueArgs has the
// formula.
#pragma once

#include "cpu/simd/math.hpp"
#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

/// One copy of each activation serves every form of the epilogue.
template <class V>
[[gnu::noinline]] static typename V::Vec activate_gate(Activation activation, typename V::Vec x) {
  math::with_activation(activation, [&](auto which) SLANTILE_INLINE_LAMBDA {
    x = math::activate<V, decltype(which)::value>(x);
  });
  return x;
}

/// `count` values of a row, from column `col` on.
template <class V, class Format>
SLANTILE_LOCAL typename V::Vec load_part(const ConstMatrix& from, int64_t row, int64_t col,
                                         int64_t count) {
  const std::byte* at = from.data + (row * from.row_stride + col * from.col_stride);
  if (count == V::kLanes && from.col_stride == Format::kSize) return V::load(Format{}, at);
  return gather<V>(Format{}, at, from.col_stride, count);
}

/// With kFused, there may be a gate or an addend. The arguments are a copy, so that the compiler
/// need not read them again after each store.
template <class V, class Format, bool kIntegers, bool kFused>
static void epilogue_as(const EpilogueArgs args) {
  using Vec = typename V::Vec;
  const Matrix& out = args.out;
  const float* col_bias = args.bias_per_row ? nullptr : args.bias;
  const int64_t vector_cols = out.col_stride == Format::kSize ? out.cols - out.cols % V::kLanes : 0;

  for (int64_t row = 0; row < out.rows; ++row) {
    const std::byte* acc = args.acc + row * args.acc_stride * F32::kSize;
    const Vec row_bias = V::broadcast(args.bias != col_bias ? args.bias[row] : 0.0F);
    const Vec row_scale = V::broadcast(
        kIntegers ? read(F32{}, args.row_scales.data + row * args.row_scales.stride) : args.alpha);
    const auto result = [&](int64_t col, int64_t count) SLANTILE_INLINE_LAMBDA {
      Vec y = V::load(F32{}, acc + col * F32::kSize);
      Vec scale = row_scale;
      if constexpr (kIntegers) {
        y = __builtin_convertvector(cast<typename V::Ints>(y), Vec);
        scale *= V::load(args.col_scales + col);
      }
      y = V::fma(scale, y, col_bias != nullptr ? V::load(col_bias + col) : row_bias);
      if (kFused && args.gate.data != nullptr) {
        y *= activate_gate<V>(args.activation, load_part<V, Format>(args.gate, row, col, count));
      }
      if (kFused && args.addend.data != nullptr) {
        y = V::fma(V::broadcast(args.beta), load_part<V, Format>(args.addend, row, col, count), y);
      }
      return y;
    };
    std::byte* line = out.data + row * out.row_stride;
    for (int64_t col = 0; col < vector_cols; col += V::kLanes) {
      V::store(Format{}, line + col * Format::kSize, result(col, V::kLanes));
    }
    for (int64_t col = vector_cols; col < out.cols; col += V::kLanes) {
      const int64_t count = smaller(V::kLanes, out.cols - col);
      scatter<V>(Format{}, line + col * out.col_stride, out.col_stride, count, result(col, count));
    }
  }
}

template <class V>
static void epilogue(const EpilogueArgs& args) {
  const bool fused = args.gate.data != nullptr || args.addend.data != nullptr;
  with_format(args.out.dtype, [&]<class Format>(Format /*format*/) {
    if (args.col_scales != nullptr) {
      fused ? epilogue_as<V, Format, true, true>(args) : epilogue_as<V, Format, true, false>(args);
    } else {
      fused ? epilogue_as<V, Format, false, true>(args)
            : epilogue_as<V, Format, false, false>(args);
    }
  });
}

}  // namespace slantile::cpu
