// What array.cpp needs from each array library.
#pragma once

#include <dlpack/dlpack.h>

#include "interop/array.hpp"

namespace slantile::python {

namespace numpy {
void initialize();
bool is_array(nb::handle object);
Array import(nb::handle object, std::string_view name, Access access);
nb::object from_sequence(nb::handle sequence, std::string_view name);
nb::object empty(std::span<const int64_t> shape, DType dtype);
/// Returns the array itself, or its element if it has no dimensions, as NumPy's functions return.
nb::object as_result(nb::handle array);
std::optional<DType> parse_dtype(nb::handle object);
}  // namespace numpy

/// The extension neither imports nor links torch. It uses only Python calls and DLPack.
namespace torch {
bool is_tensor(nb::handle object);
/// Views the memory of a tensor that needs none of the checks of `import`.
Array view(nb::handle tensor, std::string_view name);
Array import(nb::handle tensor, std::string_view name, Access access);
nb::object empty(const Array& like, std::span<const int64_t> shape, DType dtype);
/// Returns the cudaStream_t that torch's own operators would use.
void* current_stream(int device);
/// Tells autograd that the tensor's values have changed.
void mark_written(nb::handle tensor);
std::optional<DType> parse_dtype(nb::handle object);
}  // namespace torch

namespace dlpack {
Array view(const DLTensor& tensor, std::string_view name);
Array import(nb::handle object, std::string_view name, Access access);
/// Converts an allocated result to the array library of the input. If that library has no
/// `from_dlpack`, the result stays a NumPy array.
nb::object export_result(const Array& result);
}  // namespace dlpack

[[noreturn]] void refuse_dtype(std::string_view name, const std::string& dtype);

/// Reports, in one line, why an array's own library would not hand over its memory.
[[noreturn]] void refuse_export(std::string_view name, const nb::python_error& error);

}  // namespace slantile::python
