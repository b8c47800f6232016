#pragma once

#include "cpu/dispatch.hpp"
#include "cpu/gemm/f32/operands.hpp"

namespace slantile::cpu {

/// The pairs, in whole steps, that hold `depth` values.
inline int64_t pair_depth(const PairKernels& kernels, int64_t depth) {
  return round_up(ceil_div(depth, 2), kernels.step);
}

/// Fills the last step of a packed `b` of `rows` x `cols` values with zeros.
void pad_pair_rows(const PairKernels& kernels, int64_t rows, int64_t cols, const Panels& to);

// These two choose between FMAs and native bf16, by the type of `a`.
KernelShape matmul_kernel_shape(const Isa& isa, DType a_type);
void run_matmul_tiles(const Context& context, const FloatOperands& operands,
                      std::span<Segment> segments, const Plan& plan);

}  // namespace slantile::cpu
