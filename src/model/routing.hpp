#pragma once

#include <cstdint>

#include "model/model.hpp"
#include "model/site.hpp"

namespace slantile::model {

/// Which experts each token goes to. The experts' rows are sorted by expert, and then by token.
class Routing {
 public:
  Routing(const Model& model, int64_t most_tokens, cpu::Carver& memory);

  /// Room for the router's logits, [tokens, experts].
  [[nodiscard]] Matrix logits(const Router& router, int64_t tokens) const;

  /// Chooses the experts from those logits. The result lasts until the next call.
  ExpertRows route(const cpu::Context& context, const Router& router, int64_t tokens);

  /// Writes the weighted sum of a token's rows of `results`, in the order of its choices, to `sum`.
  void mix(const cpu::Isa& isa, const Router& router, int64_t token, const ConstMatrix& results,
           const Matrix& sum) const;

 private:
  void choose(const cpu::Isa& isa, const Router& router, int64_t token) const;

  float* logits_;
  // For each choice of each token:
  int64_t* experts_;
  float* weights_;
  int64_t* places_;  ///< its row among the experts' rows
  int64_t* picks_;   ///< the token of each of those rows
  RowRun* runs_;
  Segment* segments_;
};

}  // namespace slantile::model
