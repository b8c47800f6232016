// Which device a call runs on.
#pragma once

#include <optional>
#include <string>

#include "interop/array.hpp"
#include "module.hpp"
#include "slantile/cuda.hpp"

namespace slantile::python {

/// An operator that can run on CUDA holds one of these while it imports its arguments, which must
/// then all be on one device. Without one, only arrays in CPU memory can be imported, so no other
/// code ever sees a device's address.
class Placement {
 public:
  Placement();
  ~Placement();
  Placement(const Placement&) = delete;
  Placement& operator=(const Placement&) = delete;

  /// Refuses an array that the current call cannot take.
  static void admit(const Array& array, std::string_view name);

  [[nodiscard]] bool is_cuda() const { return device_.value_or(kCpu) != kCpu; }

  /// torch's current stream on that device.
  [[nodiscard]] cuda::Stream stream() const;

  /// Calls `work()` or `work(stream)`, without the GIL. An operator that is given a stream first is
  /// found in slantile::cuda.
  template <class Work>
  void run(const Work& work) const {
    if (!is_cuda()) return without_gil([&] { work(); });
    const cuda::Stream current = stream();
    without_gil([&] { work(current); });
  }

 private:
  Placement* outer_;
  std::optional<int> device_;
  std::string first_;  ///< the argument that chose it
};

/// For a `device` argument: nothing for None or the CPU, else torch's current stream there.
std::optional<cuda::Stream> import_device(nb::handle device);

/// Calls a function of slantile._cuda, which lays out CUDA tensors with torch's own operators.
template <class... Arguments>
nb::object call_cuda_helper(const char* name, const Arguments&... arguments) {
  return nb::module_::import_("slantile._cuda").attr(name)(arguments...);
}

}  // namespace slantile::python
