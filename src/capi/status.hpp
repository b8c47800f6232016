#pragma once

#include "slantile/slantile.h"

namespace slantile::capi {

/// Thrown through the tuner or the decoder when the caller's callback asks it to stop.
struct Stopped {};

/// Records the exception that is being handled, and returns its status.
slantile_status current_failure() noexcept;

/// Runs the body of a C function.
template <class Body>
slantile_status guarded(const Body& body) noexcept {
  try {
    body();
    return SLANTILE_OK;
  } catch (...) {
    return current_failure();
  }
}

}  // namespace slantile::capi
