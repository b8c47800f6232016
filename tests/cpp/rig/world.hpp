// Ranks that are threads of the test's own process.
#pragma once

#include <cstdint>
#include <functional>

#include "slantile/dist.hpp"

namespace slantile::rig {

struct World {
  int ranks = 2;
  dist::Progress progress = dist::Progress::polled;
  int64_t largest_message = 1 << 20;

  /// Runs `body(group, rank)` on every rank. Returns how often a helper thread polled.
  int64_t run(const std::function<void(dist::Group&, size_t)>& body) const;
};

}  // namespace slantile::rig
