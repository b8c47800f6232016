// Python objects whose C++ type carries a Python annotation. nanobind's stubgen writes _core.pyi
// from the C++ signatures, and would annotate a plain nb::object as `object`.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <utility>

namespace slantile::python {

namespace nb = nanobind;

/// A string literal as a template argument.
template <size_t kSize>
struct Annotation {
  constexpr Annotation(const char (&literal)[kSize]) { std::copy_n(literal, kSize, text); }
  char text[kSize]{};
};

/// A parameter or result that the stub annotates as `kAnnotation`. Any object converts to it, so
/// that the import functions can refuse a wrong one with a better message than nanobind's.
template <Annotation kAnnotation>
class Annotated : public nb::object {
 public:
  using nb::object::object;
  Annotated(nb::object value) : nb::object(std::move(value)) {}

  // nanobind's type caster reads these two members.
  static constexpr auto Name = nb::detail::const_name(kAnnotation.text);
  static bool check_(nb::handle /*value*/) { return true; }
};

/// An array of NumPy, torch or any other library with DLPack. No one Python type covers them all.
using PyArray = Annotated<"typing.Any">;
using PyPlan = Annotated<"slantile._plan.Plan">;
using PyQuantized = Annotated<"slantile._quant.Quantized">;

}  // namespace slantile::python
