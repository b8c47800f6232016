#pragma once

#include <cstdint>
#include <string_view>

#pragma GCC visibility push(default)
namespace slantile {

/// Operands are bf16, f16 or f32. The other types describe masks, lengths and quantised codes.
enum class DType : uint8_t { bf16, f16, f32, f64, boolean, i8, u8, i16, u16, i32, u32, i64, u64 };

constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::i8:
    case DType::u8:
      return 1;
    case DType::bf16:
    case DType::f16:
    case DType::i16:
    case DType::u16:
      return 2;
    case DType::f32:
    case DType::i32:
    case DType::u32:
      return 4;
    default:
      return 8;
  }
}

/// NumPy's name for the type: "bfloat16", "float32", "int64", "bool".
std::string_view name_of(DType dtype);

}  // namespace slantile
#pragma GCC visibility pop
