// Digests by which ranks find out whether they run the same model on the same tokens. They catch
// mistakes, and are no defence against a rank that lies.
#pragma once

#include <bit>
#include <cstdint>

#include "slantile/decoder.hpp"

namespace slantile::model {

constexpr uint64_t digest_with(uint64_t digest, uint64_t value) {
  return std::rotl((digest ^ value) * 0x9e3779b97f4a7c15, 29) + 1;
}

/// Covers the constants, every shape and type, the small arrays, and a row of each matrix. Reading
/// more would make each rank fetch the others' shares from disk.
uint64_t fingerprint_of(const DecoderWeights& weights, DType dtype);

}  // namespace slantile::model
