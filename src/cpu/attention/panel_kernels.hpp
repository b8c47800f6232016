// Attention's kernels for a panel of queries, which come between and after the GEMM's two products.
#pragma once

#include "cpu/attention/arithmetic.hpp"

namespace slantile::cpu {

/// Turns the products of one vector of queries into scores, and returns the largest.
template <class V, bool kCapped>
static typename V::Vec scores_in_place(const SoftmaxArgs args, int64_t lane) {
  using Vec = typename V::Vec;
  using Ints = typename V::Ints;
  const auto load_lanes = [&](const int32_t* from) SLANTILE_INLINE_LAMBDA {
    return load_unaligned<Ints>(reinterpret_cast<const std::byte*>(from + lane));
  };
  const Ints begins = load_lanes(args.begins);
  const Ints ends = load_lanes(args.ends);
  const auto score = [&](int64_t key, bool at_edge) SLANTILE_INLINE_LAMBDA {
    float* at = args.scores + key * kPanelQueries + lane;
    Vec value = score_of<V, kCapped>(V::load(at), args.options);
    if (at_edge) {
      const auto index = static_cast<int32_t>(key);
      value = begins <= index ? value : hidden_score<V>();
      value = ends > index ? value : hidden_score<V>();
      if (args.hidden != nullptr) {
        value = load_lanes(args.hidden + key * kPanelQueries) == 0 ? value : hidden_score<V>();
      }
    }
    V::store(at, value);
    return value;
  };
  Vec largest = V::broadcast(kNoScore);
  int64_t key = 0;
  for (; key < args.common_begin; ++key) largest = larger(score(key, true), largest);
  for (; key + 4 <= args.common_end; key += 4) {
    largest = larger(larger(larger(score(key, false), score(key + 1, false)),
                            larger(score(key + 2, false), score(key + 3, false))),
                     largest);
  }
  for (; key < args.keys; ++key) largest = larger(score(key, true), largest);
  return largest;
}

/// Turns the scores of one vector of queries into weights, and returns their sum.
template <class V, bool kRounds, bool kPairs>
static typename V::Vec weights_in_place(float* scores, int64_t keys, typename V::Vec largest) {
  using Vec = typename V::Vec;
  Vec sum = V::zero();
  const auto weight = [&](int64_t key) SLANTILE_INLINE_LAMBDA {
    const Vec value = weight_of<V, kRounds>(V::load(scores + key * kPanelQueries), largest);
    sum += value;
    return value;
  };
  const auto store = [&](int64_t key, Vec first, Vec second) SLANTILE_INLINE_LAMBDA {
    if constexpr (kPairs) {
      // The instruction takes the high half of a word first.
      first = math::from_bits<V>(math::to_bits<V>(first) | math::to_bits<V>(second) >> 16);
    }
    V::store(scores + (kPairs ? key / 2 : key) * kPanelQueries, first);
  };
  int64_t key = 0;
  _Pragma("GCC unroll 2") for (; key + 2 <= keys; key += 2) {
    const Vec first = weight(key);
    const Vec second = weight(key + 1);
    store(key, first, second);
    if constexpr (!kPairs) store(key + 1, second, second);
  }
  if (key < keys) store(key, weight(key), V::zero());
  return sum;
}

template <class V>
static void panel_softmax(const SoftmaxArgs& args, PanelTotals& totals, PanelFactors& factors) {
  using Vec = typename V::Vec;
  const auto scores =
      args.options.softcap != 0 ? scores_in_place<V, true> : scores_in_place<V, false>;
  const auto weights = !args.options.rounds_weights ? weights_in_place<V, false, false>
                       : args.pairs_weights         ? weights_in_place<V, true, true>
                                                    : weights_in_place<V, true, false>;
  for (int64_t lane = 0; lane < args.queries; lane += V::kLanes) {
    const Vec block_largest = scores(args, lane);
    const Vec block_weight = weights(args.scores + lane, args.keys, block_largest);
    Vec largest = V::load(totals.largest.of + lane);
    const Join<V> join = join_for<V>(largest, block_largest);
    V::store(totals.largest.of + lane, largest);
    V::store(totals.weight.of + lane, join(V::load(totals.weight.of + lane), block_weight));
    V::store(factors.of_totals.of + lane, join.of_totals);
    V::store(factors.of_block.of + lane, join.of_block);
  }
}

template <class V>
static void panel_join(const float* block, const PanelFactors& factors, int64_t size,
                       int64_t queries, float* sums) {
  for (int64_t lane = 0; lane < queries; lane += V::kLanes) {
    const Join<V> join{V::load(factors.of_totals.of + lane), V::load(factors.of_block.of + lane)};
    _Pragma("GCC unroll 4") for (int64_t at = lane; at < size * kPanelQueries;
                                 at += kPanelQueries) {
      V::store(sums + at, join(V::load(sums + at), V::load(block + at)));
    }
  }
}

template <class V>
static void panel_normalize(const PanelTotals& totals, int64_t size, int64_t queries, float* sums,
                            PerQuery& checks) {
  using Vec = typename V::Vec;
  for (int64_t lane = 0; lane < queries; lane += V::kLanes) {
    const Vec weight = V::load(totals.weight.of + lane);
    Vec check = V::zero();
    for (int64_t at = lane; at < size * kPanelQueries; at += kPanelQueries) {
      const Vec result = normalized<V>(V::load(sums + at), weight);
      V::store(sums + at, result);
      check += math::abs<V>(result);
    }
    V::store(checks.of + lane, check);
  }
}

}  // namespace slantile::cpu
