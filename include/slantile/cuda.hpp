// The operators on an NVIDIA GPU. Each takes the arguments of its namesake for the CPU, with every
// view pointing to the memory of one device, queues its work on a stream and returns. None waits
// for the GPU or reads device memory, so all can be captured in a CUDA graph. `tune` is the
// exception, and a kernel's first use on a device waits for its `self_test`, which leaves a capture
// alone. In a build without CUDA, all but `is_built` throw.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "slantile/masked.hpp"
#include "slantile/matmul.hpp"
#include "slantile/plan.hpp"
#include "slantile/quant.hpp"
#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile::cuda {

bool is_built();

struct Stream {
  void* handle = nullptr;  ///< a cudaStream_t
  int device = -1;         ///< the one that it belongs to; -1 for the calling thread's current one

  /// Supplies scratch in place of the library's pool: device memory, aligned to 256 bytes. A call
  /// drops it once its work is queued, so only later work on this stream may reuse it.
  std::shared_ptr<void> (*allocate)(const Stream& stream, int64_t bytes) = nullptr;
  void* context = nullptr;  ///< for `allocate`

  /// Set this if long kernels of other streams, such as NCCL's, run at the same time. Products are
  /// then cut into pieces that any multiprocessor can take, which is slower on an idle GPU.
  bool has_company = false;
};

struct Verdict {
  std::string kernels;
  std::optional<std::string> fault;  ///< the first wrong answer, or CUDA's error
};

/// Whether each family of kernels computes a few known answers on this device. An operator whose
/// family fails throws instead of running.
std::vector<Verdict> self_test(const Stream& stream);

void matmul(const Stream& stream, const ConstBatch& a, const ConstBatch& b, const Batch& out,
            const MatmulOptions& options = {});

/// Values on the device cannot be refused. A length is clamped to its range, and any value of a
/// mask but zero marks a valid row.
void masked_bmm(const Stream& stream, const ConstBatch& a, const ConstBatch& b, const Batch& out,
                const MaskedOptions& options = {});

/// A negative size counts as 0, and the groups end at the last row of `a`.
void grouped_matmul(const Stream& stream, const ConstMatrix& a, const ConstBatch& b,
                    const ConstVector& group_sizes, const Matrix& out,
                    const GroupedOptions& options = {});

/// `result` is on the device too.
void dot(const Stream& stream, const ConstVector& x, const ConstVector& y, float* result);

void quantize(const Stream& stream, const ConstMatrix& x, const Quantized& out,
              const QuantizeOptions& options = {});
void dequantize(const Stream& stream, const ConstQuantized& q, const Matrix& out);

/// `x` is not a list, and there is no strategy to choose.
void flat_quant(const Stream& stream, const ConstBatch& x, const ConstMatrix& p1,
                const ConstMatrix& p2, const Quantized& out, const FlatQuantOptions& options = {});

/// Packed weights are a copy on the device of what `pack` makes. They are accepted so that a layer
/// can move between devices, and are no faster than plain ones.
void quant_matmul(const Stream& stream, const ConstQuantized& x, const PackedQuantizedView& w,
                  const Matrix& out, const QuantMatmulOptions& options = {});
void quant_matmul(const Stream& stream, const ConstQuantized& x, const ConstQuantized& w,
                  const Matrix& out, const QuantMatmulOptions& options = {});

// A dist::Device on a GPU does its local work with `matmul` and these two operators.

/// Copies between matrices of one type and shape. `from` may be blocked.
void copy(const Stream& stream, const ConstMatrix& from, const Matrix& out);

inline constexpr int kMostSummands = 256;

/// out = parts[0] + parts[1] + ... + bias, added in f32 in that order and rounded once. The parts
/// differ only in their addresses.
void add(const Stream& stream, std::span<const ConstMatrix> parts,
         const std::optional<ConstVector>& bias, const Matrix& out);

// The GPU reads a plan's kernel, tile shape, order and group, and only reports its other fields.
Plan plan(const Stream& stream, const Problem& problem);
std::vector<Plan> candidates(const Stream& stream, const Problem& problem);
Plan tune(const Stream& stream, const Problem& problem,
          const std::function<void(const Trial&)>& on_trial = {});

}  // namespace slantile::cuda
#pragma GCC visibility pop
