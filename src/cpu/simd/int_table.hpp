#pragma once

#include "cpu/gemm/f32/ukernel_strided.hpp"
#include "cpu/gemm/int/ukernel.hpp"
#include "cpu/quantize/kernel.hpp"

namespace slantile::cpu {

template <class V, QuantFormat kFormat>
static constexpr CodeKernels code_kernels_over() {
  // With 32-bit sums, int8 differs from int4 only in how `a` is packed.
  constexpr QuantFormat kOfWeights = kIsMx<kFormat> ? kFormat : QuantFormat::int4;
  constexpr QuantFormat kOfSums = V::kNarrowSums ? kFormat : kOfWeights;
  return {pack_code_row<V, kFormat>, pack_code_strip<V, kOfWeights>, multiply_codes<V, kOfSums>,
          stream_codes<V, kOfSums>, finish_codes<V, !kIsMx<kFormat>>};
}

template <class V>
static constexpr QuantKernels code_products_over() {
  return {
      .tile_rows = V::kCodeRows,
      .panel_cols = kCodePanelCols<V>,
      .stream_rows = V::kCodeStreamRows,
      .by_format = {code_kernels_over<V, QuantFormat::int4>(),
                    code_kernels_over<V, QuantFormat::int8>(),
                    code_kernels_over<V, QuantFormat::mxfp4>()},
      .count_products = count_products<V>,
  };
}

template <class V>
static constexpr QuantKernels quant_kernels_over() {
  QuantKernels kernels = code_products_over<V>();
  kernels.encode = {int64_t{V::kFactorVectors} * V::kLanes,
                    multiply_factor<V>,
                    scale_row<V>,
                    peak<V>,
                    encode_int<V>,
                    encode_mx<V>};
  return kernels;
}

}  // namespace slantile::cpu
