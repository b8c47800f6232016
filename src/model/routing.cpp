#include "model/routing.hpp"

#include <algorithm>
#include <cmath>

namespace slantile::model {
namespace {

/// As in a descending sort by PyTorch, NaN comes before every number.
bool is_before(float x, float y) { return x > y || (std::isnan(x) && !std::isnan(y)); }

}  // namespace

Routing::Routing(const Model& model, int64_t most_tokens, cpu::Carver& memory)
    : logits_(memory.take<float>(most_tokens * model.most_experts)),
      experts_(memory.take<int64_t>(most_tokens * model.most_chosen)),
      weights_(memory.take<float>(most_tokens * model.most_chosen)),
      places_(memory.take<int64_t>(most_tokens * model.most_chosen)),
      picks_(memory.take<int64_t>(most_tokens * model.most_chosen)),
      runs_(memory.take<RowRun>(model.most_experts)),
      segments_(memory.take<Segment>(model.most_experts)) {}

Matrix Routing::logits(const Router& router, int64_t tokens) const {
  return Matrix::row_major(logits_, DType::f32, tokens, router.weight.rows);
}

void Routing::choose(const cpu::Isa& isa, const Router& router, int64_t token) const {
  const int64_t chosen = router.chosen;
  const auto softmax = [&](float* values, int64_t count) {
    const Matrix row = Matrix::row_major(values, DType::f32, 1, count);
    isa.rowwise->softmax(row, row);
  };
  float* scores = logits_ + token * router.weight.rows;
  if (router.softmax_first) softmax(scores, router.weight.rows);

  // An insertion sort keeps equal scores in the order of their experts.
  int64_t* experts = experts_ + token * chosen;
  for (int64_t expert = 0; expert < router.weight.rows; ++expert) {
    int64_t place = std::min(expert, chosen);
    for (; place > 0 && is_before(scores[expert], scores[experts[place - 1]]); --place) {
      if (place < chosen) experts[place] = experts[place - 1];
    }
    if (place < chosen) experts[place] = expert;
  }

  float* weights = weights_ + token * chosen;
  float total = 0;
  for (int64_t i = 0; i < chosen; ++i) total += weights[i] = scores[experts[i]];
  if (!router.softmax_first) return softmax(weights, chosen);
  for (int64_t i = 0; router.renormalises && i < chosen; ++i) weights[i] /= total;
}

ExpertRows Routing::route(const cpu::Context& context, const Router& router, int64_t tokens) {
  const int64_t experts = router.weight.rows;
  const int64_t choices = tokens * router.chosen;
  for_each_band(context, tokens, experts * router.chosen, [&](Range band) {
    for (int64_t token = band.begin; token < band.end; ++token) choose(context.isa, router, token);
  });

  std::fill_n(runs_, experts, RowRun{});
  for (int64_t i = 0; i < choices; ++i) places_[i] = runs_[experts_[i]].count++;
  size_t used = 0;
  for (int64_t expert = 0, row = 0; expert < experts; row += runs_[expert++].count) {
    runs_[expert].row = row;
    if (runs_[expert].count == 0) continue;
    segments_[used++] = {
        .b_entry = expert, .rows = runs_[expert].count, .runs = {runs_ + expert, 1}};
  }
  for (int64_t i = 0; i < choices; ++i) {
    places_[i] += runs_[experts_[i]].row;
    picks_[places_[i]] = i / router.chosen;
  }
  // The largest go first, so that small ones fill the gaps at the end.
  std::sort(segments_, segments_ + used, [](const Segment& x, const Segment& y) {
    return std::pair(y.rows, x.b_entry) < std::pair(x.rows, y.b_entry);
  });
  return {{segments_, used}, {picks_, static_cast<size_t>(choices)}};
}

void Routing::mix(const cpu::Isa& isa, const Router& router, int64_t token,
                  const ConstMatrix& results, const Matrix& sum) const {
  const int64_t first = token * router.chosen;
  for (int64_t i = first; i < first + router.chosen; ++i) {
    isa.kernels->epilogue({.acc = results.at(places_[i], 0),
                           .out = sum,
                           .alpha = weights_[i],
                           .addend = i > first ? sum : Matrix{},
                           .beta = 1});
  }
}

}  // namespace slantile::model
