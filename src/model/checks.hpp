#pragma once

#include "slantile/decoder.hpp"

namespace slantile::model {

/// Checks every view, size and constant, so that a step need check none. An error names the field.
void check_weights(const DecoderWeights& weights, const DecoderOptions& options);

}  // namespace slantile::model
