// Attention's kernels for a few queries, as in decoding. They are the gemv's loops, with another
// way to prefetch: a block of keys is too short a stream for the hardware, so the values are
// fetched while the keys are multiplied, and the next keys while the values are.
#pragma once

#include "cpu/attention/arithmetic.hpp"
#include "cpu/gemm/f32/gemv.hpp"

namespace slantile::cpu {

/// Prefetches rows line by line, at the pace of the loop that calls it.
class RowFetcher {
 public:
  [[gnu::always_inline]] explicit RowFetcher(const RowsAhead& ahead) : ahead_(ahead) {}

  [[gnu::always_inline]] void fetch(int64_t lines) {
    for (int64_t line = 0; line < lines; ++line) {
      prefetch_to_l2(ahead_.address + static_cast<uintptr_t>(offset_));
      offset_ += kCacheLine;
      if (offset_ < ahead_.bytes) continue;
      ahead_.address += static_cast<uintptr_t>(ahead_.stride);
      offset_ = 0;
    }
  }

 private:
  RowsAhead ahead_;
  int64_t offset_ = 0;
};

template <class V, class Format, int kRows>
static void few_products_as(const FewQueries few, const KeyRows keys, int64_t first,
                            const RowsAhead& ahead) {
  constexpr int64_t kRun = V::kRunBytes / Format::kSize;
  // Two vectors of keys give the FMA pipes enough chains.
  constexpr int kChains = 2;
  RowFetcher fetcher(ahead);
  for (int64_t key = 0; key < keys.count; key += int64_t{kChains} * V::kLanes) {
    typename V::Vec acc[kChains][kRows] = {};
    SLANTILE_NO_UNROLL
    for (int64_t at = 0; at < keys.size; at += kRun) {
      SLANTILE_UNROLL
      for (int64_t c = 0; c < kChains; ++c) {
        fetcher.fetch(V::kLanes * V::kRunBytes / kCacheLine);
        V::transpose(Format{},
                     keys.data + ((key + c * V::kLanes) * keys.stride + at * Format::kSize),
                     keys.stride, [&](int64_t i, typename V::Vec v) SLANTILE_INLINE_LAMBDA {
                       accumulate_column<V, kRows, kKeyBlock>(few.q + at + i, v, acc[c]);
                     });
      }
    }
    SLANTILE_UNROLL
    for (int64_t i = 0; i < int64_t{kChains} * kRows; ++i) {
      V::store(few.weights[i % kRows] + first + key + i / kRows * V::kLanes,
               acc[i / kRows][i % kRows]);
    }
  }
}

/// kVectors vectors of every value, from column `col` on. The sums of the weights come with the
/// first columns, in pipes that the FMAs leave idle.
template <class V, class Format, int kRows, int kVectors>
[[gnu::noinline]] static void few_values_as(const FewQueries few, const KeyRows values, int64_t col,
                                            RowFetcher& shared_fetcher) {
  constexpr int64_t kBytes = int64_t{kVectors} * V::kLanes * Format::kSize;
  RowFetcher fetcher = shared_fetcher;
  typename V::Vec acc[kVectors][kRows] = {};
  float weights[kRows] = {};
  const std::byte* row = values.data + col * Format::kSize;
  SLANTILE_NO_UNROLL
  for (int64_t key = 0; key < values.count; ++key, row += values.stride) {
    fetcher.fetch((key + 1) * kBytes / kCacheLine - key * kBytes / kCacheLine);
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      accumulate_column<V, kRows, kKeyBlock>(
          few.weights[0] + key, V::load(Format{}, row + v * V::kLanes * Format::kSize), acc[v]);
    }
    SLANTILE_UNROLL
    for (int64_t query = 0; query < kRows; ++query) weights[query] += few.weights[query][key];
  }
  shared_fetcher = fetcher;
  SLANTILE_UNROLL
  for (int64_t query = 0; query < kRows; ++query) {
    few.weight[query] = weights[query];
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      V::store(few.sums + query * values.size + col + v * V::kLanes, acc[v][query]);
    }
  }
}

/// Calls `body(format, rows)` with the type of the keys and the number of queries as constants.
template <class Body>
SLANTILE_LOCAL void with_few(const FewQueries& few, const Body& body) {
  with_format(few.kv_type, [&](auto format) {
    with_constant<kFewQueries>(few.count, [&](auto rows) { body(format, rows); });
  });
}

template <class V>
static void few_products(const FewQueries& few, const KeyRows& keys, int64_t first,
                         const RowsAhead& ahead) {
  with_few(few, [&]<class Format>(Format /*format*/, auto rows) {
    few_products_as<V, Format, decltype(rows)::value>(few, keys, first, ahead);
  });
}

template <class V>
static void few_values(const FewQueries& few, const KeyRows& values, const RowsAhead& ahead) {
  RowFetcher fetcher(ahead);
  with_few(few, [&]<class Format>(Format /*format*/, auto rows) {
    constexpr int kRows = decltype(rows)::value;
    constexpr int kWide = V::kStridedAcc >= 16 || kRows <= 2 ? 4 : 2;
    int64_t col = 0;
    for (; col + int64_t{kWide} * V::kLanes <= values.size; col += int64_t{kWide} * V::kLanes) {
      few_values_as<V, Format, kRows, kWide>(few, values, col, fetcher);
    }
    for (; col < values.size; col += V::kLanes) {
      few_values_as<V, Format, kRows, 1>(few, values, col, fetcher);
    }
  });
}

template <class V>
static void few_softmax(const FewQueries& few, int64_t keys, const ScoreOptions& score_options) {
  using Vec = typename V::Vec;
  const ScoreOptions options = score_options;
  typename V::Ints lanes{};
  for (int lane = 0; lane < V::kLanes; ++lane) lanes[lane] = lane;
  for (int64_t query = 0; query < few.count; ++query) {
    float* row = few.weights[query];
    Vec largest = V::broadcast(kNoScore);
    for (int64_t key = 0; key < keys; key += V::kLanes) {
      const Vec product = V::load(row + key);
      Vec score = options.softcap != 0 ? score_of<V, true>(product, options)
                                       : score_of<V, false>(product, options);
      score = lanes < static_cast<int32_t>(keys - key) ? score : hidden_score<V>();
      V::store(row + key, score);
      largest = larger(score, largest);
    }
    float most = kNoScore;
    for (int lane = 0; lane < V::kLanes; ++lane) most = larger(float{largest[lane]}, most);
    few.largest[query] = most;
    largest = V::broadcast(most);
    for (int64_t key = 0; key < keys; key += V::kLanes) {
      const Vec score = V::load(row + key);
      V::store(row + key, options.rounds_weights ? weight_of<V, true>(score, largest)
                                                 : weight_of<V, false>(score, largest));
    }
  }
}

template <class V>
static void few_join(const FewQueries& few, int64_t size, QueryTotals* totals, float* sums) {
  for (int64_t query = 0; query < few.count; ++query) {
    typename V::Vec largest = V::broadcast(totals[query].largest);
    const Join<V> join = join_for<V>(largest, V::broadcast(few.largest[query]));
    totals[query].largest = largest[0];
    totals[query].weight =
        join(V::broadcast(totals[query].weight), V::broadcast(few.weight[query]))[0];
    for (int64_t at = query * size; at < (query + 1) * size; at += V::kLanes) {
      V::store(sums + at, join(V::load(sums + at), V::load(few.sums + at)));
    }
  }
}

template <class V>
static void few_normalize(float weight, int64_t size, float* sums) {
  for (int64_t at = 0; at < size; at += V::kLanes) {
    V::store(sums + at, normalized<V>(V::load(sums + at), V::broadcast(weight)));
  }
}

}  // namespace slantile::cpu
