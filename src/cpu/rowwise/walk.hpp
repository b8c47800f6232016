// How the row-wise kernels walk along rows of any type and stride.
//
// A kernel's body is a generic lambda. It gets a cursor, which stands for one vector's worth of
// columns, and loads and stores its rows through that. The body is compiled once for each kind of
// cursor, so its arithmetic, and hence its bits, cannot depend on the layout.
#pragma once

#include "cpu/simd/math.hpp"
#include "cpu/simd/vector.hpp"
#include "slantile/view.hpp"

namespace slantile::cpu {

template <class Byte>
SLANTILE_LOCAL BasicVector<Byte> row_of(const BasicMatrix<Byte>& matrix, int64_t row) {
  return {matrix.data + row * matrix.row_stride, matrix.dtype, matrix.cols, matrix.col_stride};
}

/// The columns of a row from `first` on.
template <class Byte>
SLANTILE_LOCAL BasicVector<Byte> columns_from(const BasicVector<Byte>& row, int64_t first) {
  return {row.data + first * row.stride, row.dtype, row.size - first, row.stride};
}

SLANTILE_LOCAL ConstVector as_input(const Vector& row) {
  return {row.data, row.dtype, row.size, row.stride};
}

/// What all the rows that a body touches have in common.
enum class RowLayout : uint8_t { contiguous_f32, contiguous, strided };

template <class... Rows>
SLANTILE_LOCAL RowLayout layout_of(const Rows&... rows) {
  if (((rows.stride != (rows.dtype == DType::f32 ? F32::kSize : Bf16::kSize)) || ...)) {
    return RowLayout::strided;
  }
  return ((rows.dtype == DType::f32) && ...) ? RowLayout::contiguous_f32 : RowLayout::contiguous;
}

/// A whole vector of contiguous elements.
template <class V, bool kAllF32>
struct WholeCursor {
  using Vec = typename V::Vec;
  int64_t index;

  [[gnu::always_inline]] Vec load(const ConstVector& row) const {
    if (kAllF32 || row.dtype == DType::f32) return V::load(F32{}, row.data + index * F32::kSize);
    const std::byte* from = row.data + index * Bf16::kSize;
    return row.dtype == DType::bf16 ? V::load(Bf16{}, from) : V::load(F16{}, from);
  }

  [[gnu::always_inline]] void store(const Vector& row, Vec values) const {
    if (kAllF32 || row.dtype == DType::f32) {
      return V::store(F32{}, row.data + index * F32::kSize, values);
    }
    std::byte* to = row.data + index * Bf16::kSize;
    row.dtype == DType::bf16 ? V::store(Bf16{}, to, values) : V::store(F16{}, to, values);
  }

  [[gnu::always_inline]] Vec pad(Vec values, float /*filler*/) const { return values; }

  /// The first or second vector of the columns that lie twice as far along.
  [[gnu::always_inline]] WholeCursor doubled(int64_t half) const {
    return {2 * index + half * V::kLanes};
  }
};

/// Up to a vector of elements at any stride.
template <class V>
struct PartCursor {
  using Vec = typename V::Vec;
  int64_t index;
  int64_t count;

  [[gnu::noinline]] Vec load(ConstVector row) const {
    Vec values = V::zero();
    if (count <= 0) return values;
    with_format(row.dtype, [&](auto format) {
      values =
          gather<V>(format, row.data + index * row.stride, row.stride, smaller(count, V::kLanes));
    });
    return values;
  }

  [[gnu::noinline]] void store(Vector row, Vec values) const {
    if (count <= 0) return;
    with_format(row.dtype, [&](auto format) {
      scatter<V>(format, row.data + index * row.stride, row.stride, smaller(count, V::kLanes),
                 values);
    });
  }

  /// Replaces the lanes past the end of the row.
  [[gnu::always_inline]] Vec pad(Vec values, float filler) const {
    static constexpr float kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return V::load(kLaneNumbers) < static_cast<float>(count) ? values : V::broadcast(filler);
  }

  [[gnu::always_inline]] PartCursor doubled(int64_t half) const {
    return {2 * index + half * V::kLanes, smaller(2 * count - half * V::kLanes, V::kLanes)};
  }
};

/// Calls `body` with a cursor at `index` and at every kStep columns after it, short of `end`.
template <class V, int64_t kStep = V::kLanes, class Body>
SLANTILE_LOCAL void walk(RowLayout layout, int64_t index, int64_t end, const Body& body) {
  if (layout == RowLayout::contiguous_f32) {
    for (; index + V::kLanes <= end; index += kStep) body(WholeCursor<V, true>{index});
  } else if (layout == RowLayout::contiguous) {
    for (; index + V::kLanes <= end; index += kStep) body(WholeCursor<V, false>{index});
  }
  for (; __builtin_expect(index < end, 0); index += kStep) {
    body(PartCursor<V>{index, smaller(end - index, V::kLanes)});
  }
}

// The order of summation, the same at every vector width. In each block of 128 columns, column i
// joins f32 chain i % 16, and each chain is then added to an f64 total of its own. At the end total
// j + 8 is added to total j, then j + 4, j + 2 and j + 1. A term meets at most eight f32 roundings.
inline constexpr int64_t kRowChains = 16;
inline constexpr int64_t kRowBlock = 128;

/// Makes kSums sums along a row. `add(cursor, chains)` adds the cursor's terms to each chain.
template <class V, int kSums, class Add>
SLANTILE_LOCAL void sum_row(RowLayout layout, int64_t size, double (&sums)[kSums], const Add& add) {
  alignas(kCacheLine) double totals[kSums][kRowChains] = {};
  for (int64_t block = 0; block < size; block += kRowBlock) {
    SLANTILE_NO_UNROLL
    for (int64_t lane = 0; lane < kRowChains; lane += V::kLanes) {
      typename V::Vec chains[kSums] = {};
      walk<V, kRowChains>(layout, block + lane, smaller(block + kRowBlock, size),
                          [&](auto at) SLANTILE_INLINE_LAMBDA { add(at, chains); });
      SLANTILE_UNROLL
      for (int sum = 0; sum < kSums; ++sum) V::add_widened(totals[sum] + lane, chains[sum]);
    }
  }
  for (int sum = 0; sum < kSums; ++sum) {
    SLANTILE_UNROLL
    for (int64_t half = kRowChains / 2; half >= 1; half /= 2) {
      for (int64_t j = 0; j < half; ++j) totals[sum][j] += totals[sum][j + half];
    }
    sums[sum] = totals[sum][0];
  }
}

}  // namespace slantile::cpu
