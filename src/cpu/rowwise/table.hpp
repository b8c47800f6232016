#pragma once

#include "cpu/rowwise/activate.hpp"
#include "cpu/rowwise/kernels.hpp"
#include "cpu/rowwise/norm.hpp"
#include "cpu/rowwise/rope.hpp"
#include "cpu/rowwise/softmax.hpp"

namespace slantile::cpu {

template <class V>
static constexpr RowwiseKernels rowwise_kernels_over() {
  return {rms_norm<V>, layer_norm<V>, softmax<V>,   log_softmax<V>,
          activate<V>, rope<V>,       rope_table<V>};
}

}  // namespace slantile::cpu
