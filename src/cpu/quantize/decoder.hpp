// From quantised rows, plain or packed, back to f32 values. The arguments have been checked.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/context.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

/// Writes the values of one row of `q` to `out`, on the calling thread.
void dequantize_row(const ConstQuantized& q, int64_t row, const Vector& out);
void dequantize_row(const PackedQuantizedView& q, int64_t row, const Vector& out);

/// Row i of `out` is row rows[i] of `q`, or row i if `rows` is empty.
void dequantize(const Context& context, const ConstQuantized& q, std::span<const int64_t> rows,
                const Matrix& out);
void dequantize(const Context& context, const PackedQuantizedView& q, std::span<const int64_t> rows,
                const Matrix& out);

}  // namespace slantile::cpu
