// Stands in for hopper.cu where CUTLASS's headers were not found.
#include "base/fail.hpp"
#include "cuda/gemm/batch.hpp"

namespace slantile::cuda {

bool has_hopper_kernel() { return false; }

void launch_hopper_gemm(const Device& /*device*/, DType /*dtype*/, const GemmBatch& /*batch*/,
                        const Epilogue& /*epilogue*/) {
  fail_value("plan.kernel is hopper, which this build lacks: it needs CUTLASS's headers");
}

}  // namespace slantile::cuda
