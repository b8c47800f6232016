#pragma once

#include "cpu/ceiling/kernel.hpp"
#include "cpu/dot/kernel.hpp"
#include "cpu/gemm/epilogue_kernel.hpp"
#include "cpu/gemm/f32/gemv.hpp"
#include "cpu/gemm/f32/pack.hpp"
#include "cpu/gemm/f32/ukernel.hpp"

namespace slantile::cpu {

template <class V>
static constexpr KernelTable kernels_over() {
  return {
      .gemm = {V::kTileRows, kPanelCols<V>, V::kStreamRows, widen<V>, multiply<V>, stream<V>,
               finish<V>},
      .dot = dot<V>,
      .ceiling = {count_fmas<V>, sum_streams<V>},
  };
}

}  // namespace slantile::cpu
