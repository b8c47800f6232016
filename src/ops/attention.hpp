#pragma once

#include <cstdint>

namespace slantile::ops {

/// 1 / sqrt(head size), with the same bits in any floating-point mode.
float default_attention_scale(int64_t size);

}  // namespace slantile::ops
