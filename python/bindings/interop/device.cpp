#include "interop/device.hpp"

#include "interop/interop.hpp"

namespace slantile::python {
namespace {

std::string name_of_device(int device) {
  return device == kCpu ? "the CPU" : "cuda:" + std::to_string(device);
}

void expect_cuda_build(std::string_view name) {
  if (cuda::is_built()) return;
  refuse(Error::Kind::type, name,
         "is on a CUDA device, but slantile was built without CUDA; use the CPU, or install it "
         "again with SLANTILE_CUDA=ON");
}

}  // namespace

Device Device::cpu_only() {
  Device device;
  device.allows_cuda_ = false;
  return device;
}

void Device::admit(const Array& array, std::string_view name) {
  if (array.device != kCpu) {
    expect_cuda_build(name);
    if (!allows_cuda_) {
      refuse(Error::Kind::type, name, "is on a CUDA device; expected an array in CPU memory");
    }
    if (array.library != Library::torch) {
      refuse(Error::Kind::type, name,
             "is on a CUDA device; expected a torch tensor there, such as torch.from_dlpack gives");
    }
  }
  if (!index_) {
    index_ = array.device;
    first_argument_ = name;
  } else if (array.device != index_) {
    refuse(Error::Kind::value, name,
           "is on " + name_of_device(array.device) + "; expected " + name_of_device(*index_) +
               ", where " + first_argument_ + " is");
  }
}

cuda::Stream Device::stream() const { return {torch::current_stream(*index_), *index_}; }

std::optional<cuda::Stream> import_device(nb::handle device) {
  const std::string text = device.is_none() ? "cpu" : text_of(device);
  if (text == "cpu") return std::nullopt;
  if (!text.starts_with("cuda"))
    refuse(Error::Kind::value, "device", "is '" + text + "'; expected 'cpu', 'cuda' or 'cuda:N'");
  expect_cuda_build("the problem");
  const int index = nb::cast<int>(call_cuda_helper("index_of", device));
  return cuda::Stream{torch::current_stream(index), index};
}

}  // namespace slantile::python
