// The steps of attention that both sets of kernels take, so that they cannot drift apart.
#pragma once

#include "cpu/attention/kernels.hpp"
#include "cpu/gemm/f32/pack.hpp"
#include "cpu/simd/math.hpp"

namespace slantile::cpu {

template <class V>
SLANTILE_LOCAL typename V::Vec hidden_score() {
  return V::broadcast(-__builtin_inff());
}

/// A NaN score need not reach the maximum, because its own weight is NaN.
template <class Vec>
SLANTILE_LOCAL Vec larger(Vec x, Vec y) {
  return x > y ? x : y;
}

template <class V>
[[gnu::noinline]] static typename V::Vec capped(typename V::Vec score, float softcap) {
  return math::tanh<V>(score / softcap) * softcap;
}

template <class V, bool kCapped>
SLANTILE_LOCAL typename V::Vec score_of(typename V::Vec product, const ScoreOptions& options) {
  const typename V::Vec score = product * options.scale;
  return kCapped ? capped<V>(score, options.softcap) : score;
}

template <class V, bool kRounds>
SLANTILE_LOCAL typename V::Vec weight_of(typename V::Vec score, typename V::Vec largest) {
  const typename V::Vec weight = math::exp_nonpositive<V>(score - largest);
  return kRounds ? rounded_to<V>(Bf16{}, weight) : weight;
}

/// The factors that bring the totals and a block to their common largest score.
template <class V>
struct Join {
  using Vec = typename V::Vec;

  [[gnu::always_inline]] Vec operator()(Vec total, Vec block) const {
    return V::fma(total, of_totals, block * of_block);
  }

  Vec of_totals;
  Vec of_block;
};

/// Also raises `largest` to that common score.
template <class V>
SLANTILE_LOCAL Join<V> join_for(typename V::Vec& largest, typename V::Vec block_largest) {
  const typename V::Vec before = largest;
  largest = larger(before, block_largest);
  return {math::exp_nonpositive<V>(before - largest),
          math::exp_nonpositive<V>(block_largest - largest)};
}

/// Adding +0 removes the sign of a zero, which a hidden key's term could have changed.
template <class V>
SLANTILE_LOCAL typename V::Vec normalized(typename V::Vec sum, typename V::Vec weight) {
  return sum / (weight == 0 ? V::broadcast(1) : weight) + V::zero();
}

}  // namespace slantile::cpu
