#include "capi/arguments.hpp"

namespace slantile::capi {

static_assert(SLANTILE_U64 - SLANTILE_BF16 == static_cast<int>(DType::u64));

DType dtype_of(std::string_view name, int dtype) {
  if (dtype < SLANTILE_BF16 || dtype > SLANTILE_U64) {
    fail_type(name, " has the type ", dtype, "; expected an enumerator such as SLANTILE_F32");
  }
  return static_cast<DType>(dtype - SLANTILE_BF16);
}

QuantFormat format_of(std::string_view name, int format, std::string_view field) {
  return enumerator(name, field, format, static_cast<QuantFormat>(kFormatCount - 1));
}

Matrix matrix_of(std::string_view name, const slantile_matrix& matrix) {
  return {static_cast<std::byte*>(const_cast<void*>(matrix.data)),
          dtype_of(name, matrix.dtype),
          matrix.rows,
          matrix.cols,
          matrix.row_stride,
          matrix.col_stride,
          enumerator(name, ".blocked", matrix.blocked, Blocked::cols),
          matrix.block_stride};
}

ConstVector vector_of(std::string_view name, const slantile_vector& vector) {
  return {static_cast<const std::byte*>(vector.data), dtype_of(name, vector.dtype), vector.size,
          vector.stride};
}

std::optional<ConstVector> vector_of(std::string_view name, const slantile_vector* vector) {
  if (vector == nullptr) return std::nullopt;
  return vector_of(name, *vector);
}

std::optional<Plan> plan_of(const slantile_plan* plan) {
  if (plan == nullptr) return std::nullopt;
  return Plan{.kernel = enumerator("plan", ".kernel", plan->kernel, Kernel::hopper),
              .tile_m = plan->tile_m,
              .tile_n = plan->tile_n,
              .block_m = plan->block_m,
              .block_n = plan->block_n,
              .block_k = plan->block_k,
              .order = enumerator("plan", ".order", plan->order, TileOrder::diagonal),
              .group = plan->group,
              .threads = plan->threads};
}

}  // namespace slantile::capi
