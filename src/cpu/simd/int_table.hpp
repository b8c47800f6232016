// Builds the tables of quantised kernels from a trait.
#pragma once

#include "cpu/gemm/int/gemv.hpp"
#include "cpu/gemm/int/ukernel.hpp"
#include "cpu/quantize/encode.hpp"

namespace slantile::cpu {

/// A set that adds only integer products to a narrower one needs no encoders, and has only this.
template <class V>
static consteval QuantKernels int_kernels_over() {
  const auto kernels_for = []<QuantFormat kX, QuantFormat kW>() {
    constexpr IntChain kChain = chain_of<V, kX, kW>();
    return IntKernels{pack_int_row<V, kX, kW>, pack_int_strip<V, kW>,
                      ukernel_int<V, kGrouped<kW>, kChain>, gemv_int<V, kW, kChain>};
  };
  return int_table(
      {.mr = V::kIntMr, .nr = kIntNr<V>, .gemv_rows = V::kIntGemvRows * V::kIntGemvPasses},
      kernels_for, count_products<V>);
}

template <class V>
static consteval QuantKernels quant_kernels_over() {
  QuantKernels kernels = int_kernels_over<V>();
  kernels.encode = encode_kernels_over<V>();
  return kernels;
}

}  // namespace slantile::cpu
