// Reads and writes the caller's arrays from a kernel, whatever their types and alignment.
#pragma once

#include "cuda/runtime/threads.hpp"

namespace slantile::cuda {

/// Whether the address and all the strides are multiples of `unit`, a power of two.
template <class... Strides>
SLANTILE_LOCAL bool is_aligned(int64_t unit, const void* address, Strides... strides) {
  return ((reinterpret_cast<int64_t>(address) | ... | strides) & (unit - 1)) == 0;
}

SLANTILE_LOCAL int operand_size(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

template <class Unsigned>
SLANTILE_DEVICE Unsigned load_bytewise(const std::byte* from, int size) {
  Unsigned bits = 0;
  SLANTILE_UNROLLED
  for (int i = 0; i < int{sizeof bits}; ++i) {
    if (i < size) bits |= Unsigned{load_global<uint8_t>(from + i)} << 8 * i;
  }
  return bits;
}

/// Loads a value of 2 or 4 bytes.
SLANTILE_DEVICE uint32_t load_bits(const std::byte* from, int size) {
  if (!is_aligned(size, from)) return load_bytewise<uint32_t>(from, size);
  return size == 4 ? load_global<uint32_t>(from) : load_global<uint16_t>(from);
}

/// Stores the low `size` bytes of `bits`, at most 4.
SLANTILE_DEVICE void store_bits(std::byte* to, int size, uint32_t bits) {
  if (size == 4 && is_aligned(4, to)) return store_global(to, bits);
  if (size == 2 && is_aligned(2, to)) return store_global(to, static_cast<uint16_t>(bits));
  SLANTILE_ROLLED
  for (int i = 0; i < size; ++i) store_global(to + i, static_cast<uint8_t>(bits >> 8 * i));
}

SLANTILE_DEVICE float load_value(DType dtype, const std::byte* from) {
  const uint32_t bits = load_bits(from, operand_size(dtype));
  return dtype == DType::f16 ? f16_to_float(bits)
                             : float_of(dtype == DType::f32 ? bits : bits << 16);
}

SLANTILE_DEVICE void store_value(DType dtype, std::byte* to, float value) {
  const uint32_t half =
      dtype == DType::f16 ? round_pair(F16{}, value, 0) : round_pair(Bf16{}, value, 0);
  store_bits(to, operand_size(dtype), dtype == DType::f32 ? bits_of(value) : half);
}

/// Eight consecutive values, which is as many as a 16-byte chunk holds of a 16-bit type.
struct Eight {
  float at[8];
};

SLANTILE_DEVICE Eight as_floats(const Chunk& low, const Chunk& high) {
  Eight values;
  SLANTILE_UNROLLED
  for (int i = 0; i < 8; ++i) values.at[i] = float_of((i < 4 ? low : high).at[i % 4]);
  return values;
}

/// Loads from an address that is aligned to 16 bytes.
SLANTILE_DEVICE Eight load_eight(DType dtype, const std::byte* from) {
  const auto chunk = load_global<Chunk>(from);
  if (dtype == DType::f32) return as_floats(chunk, load_global<Chunk>(from + 16));
  Eight values;
  SLANTILE_UNROLLED
  for (int i = 0; i < 8; ++i) {
    const uint32_t half = chunk.at[i / 2] >> i % 2 * 16;
    values.at[i] = dtype == DType::f16 ? f16_to_float(half) : float_of(half << 16);
  }
  return values;
}

template <class Format>
SLANTILE_DEVICE Chunk rounded(Format format, const Eight& values) {
  const float(&v)[8] = values.at;
  return {{round_pair(format, v[0], v[1]), round_pair(format, v[2], v[3]),
           round_pair(format, v[4], v[5]), round_pair(format, v[6], v[7])}};
}

/// Stores to an address that is aligned to 16 bytes.
SLANTILE_DEVICE void store_eight(DType dtype, std::byte* to, const Eight& values) {
  if (dtype == DType::bf16) return store_global(to, rounded(Bf16{}, values));
  if (dtype == DType::f16) return store_global(to, rounded(F16{}, values));
  const float(&v)[8] = values.at;
  store_global(to, Chunk{{bits_of(v[0]), bits_of(v[1]), bits_of(v[2]), bits_of(v[3])}});
  store_global(to + 16, Chunk{{bits_of(v[4]), bits_of(v[5]), bits_of(v[6]), bits_of(v[7])}});
}

/// Loads elements `first` to `first + 7` of any vector, with zeros past its end.
SLANTILE_DEVICE Eight load_eight(const ConstVector& vector, int64_t first) {
  const std::byte* from = vector.data + first * vector.stride;
  const int count = within(vector.size - first, 8);
  if (count == 8 && vector.stride == operand_size(vector.dtype) && is_aligned(16, from)) {
    return load_eight(vector.dtype, from);
  }
  Eight values;
  SLANTILE_UNROLLED
  for (int i = 0; i < 8; ++i) {
    values.at[i] = i < count ? load_value(vector.dtype, from + i * vector.stride) : 0;
  }
  return values;
}

/// Loads a chunk of elements that lie `step` bytes apart, with zeros after the first `count`.
template <class Element>
SLANTILE_DEVICE Chunk gather(const std::byte* from, int64_t step, int count) {
  constexpr int kSize = sizeof(Element);
  Chunk chunk{};
  const auto collect = [&](const auto& load) {
    SLANTILE_UNROLLED
    for (int i = 0; i < 16 / kSize; ++i) {
      const uint32_t bits = i < count ? load(from + i * step) : 0;
      chunk.at[i * kSize / 4] |= bits << i * kSize % 4 * 8;
    }
  };
  if (is_aligned(kSize, from, step)) {
    collect([](const std::byte* at) { return uint32_t{load_global<Element>(at)}; });
  } else {
    collect([](const std::byte* at) { return load_bytewise<uint32_t>(at, kSize); });
  }
  return chunk;
}

/// Brings such a chunk of 16-bit values to shared memory, as a `copy_async` if it can.
SLANTILE_DEVICE void stage_halves(Shared to, const std::byte* from, int64_t step, int count) {
  if (count >= 8 && step == 2 && is_aligned(16, from)) return copy_async<16>(to, from);
  store_shared(to, gather<uint16_t>(from, step, count));
}

/// Brings up to four values of any operand type to shared memory, as f32.
SLANTILE_DEVICE void stage_floats(Shared to, DType dtype, const std::byte* from, int64_t step,
                                  int count) {
  const bool is_copy = dtype == DType::f32 && is_aligned(4, from, step);
  if (is_copy && count == 4 && step == 4 && is_aligned(16, from)) return copy_async<16>(to, from);
  SLANTILE_UNROLLED
  for (int i = 0; i < 4; ++i) {
    if (is_copy && i < count) {
      copy_async<4>(to + 4 * i, from + i * step);
    } else {
      store_shared(to + 4 * i, i < count ? load_value(dtype, from + i * step) : 0.0F);
    }
  }
}

/// Returns lengths[index], of any integer type, clamped to [0, most]; or `most` without lengths.
SLANTILE_DEVICE int64_t length_at(const ConstVector& lengths, int64_t index, int64_t most) {
  if (lengths.data == nullptr) return most;
  const DType dtype = lengths.dtype;
  const int size = static_cast<int>(size_of(dtype));
  const std::byte* from = lengths.data + index * lengths.stride;
  const uint64_t bits = size < 4 || !is_aligned(size, from) ? load_bytewise<uint64_t>(from, size)
                        : size == 4                         ? load_global<uint32_t>(from)
                                                            : load_global<uint64_t>(from);
  const bool is_signed =
      dtype == DType::i8 || dtype == DType::i16 || dtype == DType::i32 || dtype == DType::i64;
  if (is_signed && bits >> (8 * size - 1) != 0) return 0;
  return bits < static_cast<uint64_t>(most) ? static_cast<int64_t>(bits) : most;
}

}  // namespace slantile::cuda
