// Converts the C arguments to C++ ones. Only what the C++ types cannot express is checked here:
// enumerators, counts and pointers to results. The operators check the rest.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "base/fail.hpp"
#include "ops/checks/views.hpp"
#include "slantile/cuda.hpp"
#include "slantile/dist.hpp"
#include "slantile/rowwise.hpp"
#include "slantile/slantile.h"

struct slantile_group {
  slantile::dist::Group ranks;
};

namespace slantile::capi {

/// Converts a C enumerator to a C++ one, up to `last`. `first` is the C value of the C++ value 0.
template <class Enum>
Enum enumerator(std::string_view name, std::string_view field, int value, Enum last,
                int first = 0) {
  const int end = first + static_cast<int>(last);
  if (value < first || value > end) {
    fail_value(name, field, " is ", value, "; expected an enumerator, from ", first, " to ", end);
  }
  return static_cast<Enum>(value - first);
}

template <class T>
T& required(std::string_view name, T* pointer) {
  if (pointer == nullptr) fail_value(name, " is a null pointer");
  return *pointer;
}

DType dtype_of(std::string_view name, int dtype);
QuantFormat format_of(std::string_view name, int format, std::string_view field = ".format");
Matrix matrix_of(std::string_view name, const slantile_matrix& matrix);
ConstVector vector_of(std::string_view name, const slantile_vector& vector);
std::optional<ConstVector> vector_of(std::string_view name, const slantile_vector* vector);
Quantized quantized_of(std::string_view name, const slantile_quantized& q);
PackedQuantizedView quantized_of(std::string_view name, const slantile_packed_quantized& q);
RopeParameters rope_parameters_of(const slantile_rope_parameters& p);
std::optional<Plan> plan_of(const slantile_plan* plan);

inline cuda::Stream on(const slantile_stream* stream) { return {stream->handle, stream->device}; }

/// A batch, with the list of views that it refers to.
template <class Byte>
class BatchArgument {
 public:
  using View = BasicBatch<Byte>;
  using Entry = typename View::Entry;

  BatchArgument(std::string_view name, const slantile_batch& batch) : view_(convert(name, batch)) {}
  BatchArgument(const BatchArgument&) = delete;
  BatchArgument& operator=(const BatchArgument&) = delete;

  [[nodiscard]] const View& view() const { return view_; }

 private:
  View convert(std::string_view name, const slantile_batch& batch) {
    ops::check_size(name, batch.count);
    const auto count = static_cast<size_t>(batch.count);
    if (batch.list != nullptr) {
      entries_.reserve(count);
      for (size_t i = 0; i < count; ++i) entries_.push_back(matrix_of(name, batch.list[i]));
      return View::list(entries_);
    }
    const Entry first = matrix_of(name, batch.first);
    if (batch.pointers == nullptr) return {first, {{batch.count, batch.stride}}};
    return View::pointers({const_cast<const typename Entry::Data*>(batch.pointers), count}, first);
  }

  std::vector<Entry> entries_;
  View view_;
};

using InputBatch = BatchArgument<const std::byte>;
using OutputBatch = BatchArgument<std::byte>;

}  // namespace slantile::capi
