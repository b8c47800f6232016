#pragma once

#include "cpu/kernels/ceiling.hpp"
#include "cpu/kernels/dot.hpp"
#include "cpu/kernels/finish.hpp"
#include "cpu/kernels/multiply.hpp"
#include "cpu/kernels/stream.hpp"
#include "cpu/kernels/widen.hpp"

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
