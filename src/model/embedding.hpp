#pragma once

#include <cstdint>

#include "cpu/dispatch.hpp"
#include "model/model.hpp"
#include "runtime/arena.hpp"

namespace slantile::model {

/// Looks tokens up in a float or a quantised table, on the calling thread.
class Embedding {
 public:
  Embedding(const cpu::Isa& isa, const Model& model, cpu::Carver& memory);

  /// Must come before the first `look_up`.
  void pack_factors() const;

  /// Writes one f32 row, which has room for whole vectors.
  void look_up(int64_t token, const Matrix& row) const;

 private:
  void undo_transform(const QuantizedEmbedding& embedding, const Matrix& row) const;

  const cpu::Isa& isa_;
  const DecoderWeights& weights_;
  int64_t m_;
  int64_t n_;
  float* p1_;
  float* p2_;
  float* folded_;
  float* half_;  ///< the row with only `p2` undone
};

}  // namespace slantile::model
