#include "dist/cuda_rank.hpp"

#include <algorithm>

#include "gil.hpp"
#include "interop/array.hpp"

namespace slantile::python {
namespace {

class CudaRank final : public dist::Device {
 public:
  CudaRank(nb::object workspace, const cuda::Stream& stream)
      : workspace_(std::move(workspace)), stream_(stream) {
    stream_.has_company = true;
  }

  /// The group is locked by the time this runs, so the call can also claim the group's workspace.
  void check() const override {
    call("begin", stream_.device);
    cuda::plan(stream_, {});
  }

  /// A chunk must fill a large GPU several times over, and take longer than starting its messages.
  [[nodiscard]] int64_t chunks_for(int64_t m, int64_t k, int64_t n) const override {
    constexpr double kChunkRows = 512;
    constexpr double kMinWork = 0x1p34;
    constexpr double kMaxChunks = 8;
    const auto rows = static_cast<double>(m);
    const double work = rows * static_cast<double>(k) * static_cast<double>(n);
    return static_cast<int64_t>(std::min({rows / kChunkRows, work / kMinWork, kMaxChunks}));
  }

  std::byte* workspace(int64_t bytes) override {
    return reinterpret_cast<std::byte*>(call("reserve", bytes));
  }
  [[nodiscard]] int64_t capacity() const override { return call("capacity"); }

  void abandon_workspace() noexcept override {
    with_gil([&] {
      try {
        workspace_.attr("abandon")();
      } catch (nb::python_error& error) {
        error.discard_as_unraisable(workspace_);
      }
    });
  }

  void multiply(const ConstMatrix& a, const ConstMatrix& b, const std::optional<ConstVector>& bias,
                const Matrix& out) override {
    cuda::matmul(stream_, a, b, out, {.bias = bias});
  }
  void copy(const ConstMatrix& from, const Matrix& to) override { cuda::copy(stream_, from, to); }
  void add(std::span<const ConstMatrix> parts, const std::optional<ConstVector>& bias,
           const Matrix& out) override {
    cuda::add(stream_, parts, bias, out);
  }

 private:
  /// Calls a method of the Python workspace. An exception becomes an Error, which the library
  /// reports to all ranks.
  template <class... Arguments>
  int64_t call(const char* method, Arguments... arguments) const {
    return with_gil([&]() -> int64_t {
      try {
        const nb::object result = workspace_.attr(method)(arguments...);
        return result.is_none() ? 0 : nb::cast<int64_t>(result);
      } catch (const nb::python_error& error) {
        if (!error.matches(PyExc_Exception)) throw;
        const Error::Kind kind = error.matches(PyExc_ValueError)    ? Error::Kind::value
                                 : error.matches(PyExc_MemoryError) ? Error::Kind::memory
                                                                    : Error::Kind::device;
        throw Error(kind, text_of(error.value()));
      }
    });
  }

  nb::object workspace_;
  cuda::Stream stream_;
};

}  // namespace

std::unique_ptr<dist::Device> cuda_rank(dist::Group& group, const cuda::Stream& stream) {
  nb::object workspace = nb::getattr(nb::find(group), "cuda_workspace", nb::none());
  if (workspace.is_none()) {
    refuse(Error::Kind::type, "group",
           "is an MPI communicator; for CUDA tensors, expected a torch.distributed process group");
  }
  if (group.size() > cuda::kMostSummands) {
    refuse(Error::Kind::value, "group",
           "has " + std::to_string(group.size()) + " ranks; for CUDA tensors, expected at most " +
               std::to_string(cuda::kMostSummands));
  }
  return std::make_unique<CudaRank>(std::move(workspace), stream);
}

}  // namespace slantile::python
