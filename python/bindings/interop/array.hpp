// Python arrays of any library as views of their memory, and results of the same kind.
//
// An operator makes a Device, imports its arguments with it, imports or allocates its output, calls
// the library through `Device::run`, and returns `finish(output)`.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "slantile/error.hpp"
#include "slantile/view.hpp"

namespace slantile::python {

namespace nb = nanobind;

class Device;

enum class Library : uint8_t { numpy, torch, other };

enum class Access : uint8_t {
  read,      ///< refuses a tensor whose gradient would be lost
  detached,  ///< read, where nobody expects a gradient: masks, lengths, weights being packed
  write,
};

using Shape = std::vector<int64_t>;

/// `Array::device` is this value, or else the index of a CUDA device.
inline constexpr int kCpu = -1;

struct Array {
  nb::object object;  ///< the caller's array; for a new result, the input that it follows
  nb::object memory;  ///< the object that owns `data`, if `object` does not
  Library library = Library::numpy;
  bool allocated = false;
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  std::vector<BatchAxis> axes;      ///< every axis, with its stride in bytes
  Blocked blocked = Blocked::none;  ///< of the last two axes
  int64_t block_stride = 0;
  int device = kCpu;

  [[nodiscard]] int64_t ndim() const { return std::ssize(axes); }
  [[nodiscard]] Shape shape() const;

  // Each of these throws if the array has another number of dimensions.
  [[nodiscard]] Vector vector(std::string_view name) const;
  [[nodiscard]] Matrix matrix(std::string_view name) const;
  /// Returns the first matrix of an array of two or more dimensions.
  [[nodiscard]] Matrix first_matrix(std::string_view name) const;
};

/// Views the memory of `object`, which must be on `device`. `name` is for error messages.
Array import_array(nb::handle object, std::string_view name, Device& device,
                   Access access = Access::read);

/// Imports an array, or returns nothing for None.
std::optional<Array> import_optional(nb::handle object, std::string_view name, Device& device);

/// Imports a mask or sizes, given as an array or as a Python sequence of numbers.
Array import_indices(nb::handle object, std::string_view name, Device& device);

/// Allocates a contiguous, uninitialised result, in the array library and on the device of `like`.
Array allocate(const Array& like, std::span<const int64_t> shape, DType dtype);

/// Returns the Python object for an allocated or imported output. Call it after writing the output.
nb::object finish(const Array& output);

/// Parses a type given by its name ("bfloat16" or "bf16"), or as a NumPy or torch type.
DType parse_dtype(nb::handle object, std::string_view name);

/// Returns Python's `str(object)`.
std::string text_of(nb::handle object);

/// Formats a shape as "[2, 3]".
std::string describe(std::span<const int64_t> shape);

/// Throws the library's error, with the message "<name> <problem>".
[[noreturn]] void refuse(Error::Kind kind, std::string_view name, const std::string& problem);

}  // namespace slantile::python
