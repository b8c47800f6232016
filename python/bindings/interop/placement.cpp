#include "interop/placement.hpp"

#include <utility>

#include "interop/interop.hpp"

namespace slantile::python {
namespace {

thread_local Placement* current = nullptr;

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

Placement::Placement() : outer_(std::exchange(current, this)) {}
Placement::~Placement() { current = outer_; }

void Placement::admit(const Array& array, std::string_view name) {
  if (array.device != kCpu) {
    expect_cuda_build(name);
    if (array.library != Library::torch) {
      refuse(Error::Kind::type, name,
             "is on a CUDA device; expected a torch tensor there, such as torch.from_dlpack gives");
    }
    if (current == nullptr)
      refuse(Error::Kind::type, name, "is on a CUDA device; expected an array in CPU memory");
  }
  if (current == nullptr) return;
  if (!current->device_) {
    current->device_ = array.device;
    current->first_ = name;
  } else if (array.device != current->device_) {
    refuse(Error::Kind::value, name,
           "is on " + name_of_device(array.device) + "; expected " +
               name_of_device(*current->device_) + ", where " + current->first_ + " is");
  }
}

cuda::Stream Placement::stream() const { return {torch::current_stream(*device_), *device_}; }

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
