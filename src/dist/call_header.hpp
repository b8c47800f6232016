#pragma once

#include <cstdint>
#include <span>

#include "slantile/dtype.hpp"
#include "slantile/error.hpp"

namespace slantile::dist {

enum class Collective : uint8_t { all_gather, reduce_scatter, all_reduce };

/// What one rank tells all others about its call before any data moves. It travels as bytes.
struct Terms {
  int64_t m = 0;  ///< of this rank's own `a` and `b`, as are `k` and `n`
  int64_t k = 0;
  int64_t n = 0;
  int64_t out_rows = -1;  ///< -1 if `out` is yet to be made
  int64_t chunks = 0;     ///< 0 if left to the library
  int64_t capacity = 0;   ///< of the workspace, so that all know when one has to grow it
  Collective collective = Collective::all_gather;
  DType dtype = DType::f32;
  DType out_dtype = DType::f32;
  DType wire_dtype = DType::f32;
  bool has_bias = false;
  bool on_cpu = true;
  bool failed = false;
  bool unused = false;  ///< leaves no padding to be sent uninitialised
};

/// Throws, with the same words on every rank, if these calls do not fit together.
void check_agreement(std::span<const Terms> ranks);

}  // namespace slantile::dist
