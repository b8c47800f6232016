// The rig's operands as arguments of the C ABI.
#pragma once

#include <functional>

#include "slantile/quant.hpp"
#include "slantile/slantile.h"

namespace slantile::rig {

inline int to_c(DType dtype) { return SLANTILE_BF16 + static_cast<int>(dtype); }

inline slantile_matrix to_c(const ConstMatrix& m) {
  return {m.data,
          to_c(m.dtype),
          m.rows,
          m.cols,
          m.row_stride,
          m.col_stride,
          static_cast<int>(m.blocked),
          m.block_stride};
}

inline slantile_vector to_c(const ConstVector& v) {
  return {v.data, to_c(v.dtype), v.size, v.stride};
}

inline slantile_quantized to_c(const ConstQuantized& q) {
  return {static_cast<int>(q.format), q.cols, to_c(q.codes), to_c(q.scales)};
}

using CallOnStream = std::function<slantile_status(const slantile_stream*)>;

/// Makes a call and waits for its work. The CUDA emulator puts its own in place.
inline std::function<slantile_status(const CallOnStream&)> on_stream = [](const auto& call) {
  return call(nullptr);
};

}  // namespace slantile::rig
