// Attention's kernels for a few queries, as in decoding. They are the gemv's loops, with another
// way to prefetch: a block of keys is too short a stream for the hardware, so the values are
// fetched while the keys are multiplied, and the next keys while the values are.
#pragma once

#include "cpu/attention/arithmetic.hpp"
#include "cpu/gemm/f32/gemv.hpp"
#include "cpu/gemm/f32/ukernel.hpp"

namespace slantile::cpu {

/// Starts a line of a later row on its way from memory, and brings the same line of a row that is
/// soon to be read from L2 to L1.
SLANTILE_LOCAL void prefetch_row(const KeyRows& rows, const RowsAhead& ahead, int64_t row,
                                 int64_t byte) {
  prefetch_to_l2(ahead.address + static_cast<uintptr_t>(row * ahead.stride + byte));
  prefetch(rows.data, (row + kKeyGroup) * rows.stride + byte);
}

/// Two vectors of keys at a time give the FMA pipes enough chains, and share each broadcast. They
/// are transposed into L1 first, since the registers cannot hold both jobs.
template <class V, class Format, int kRows>
static void few_products_as(const FewQueries few, const KeyRows keys, int64_t first,
                            const RowsAhead ahead) {
  constexpr int64_t kRun = V::kRunBytes / Format::kSize;
  constexpr int64_t kRunsPerLine = kCacheLine / V::kRunBytes;
  constexpr int64_t kRowsPerRun = 2 * V::kLanes / kRunsPerLine;
  alignas(kCacheLine) float columns[kRun][2 * V::kLanes];
  for (int64_t key = 0; key < keys.count; key += 2 * V::kLanes) {
    typename V::Vec acc[kRows][2] = {};
    SLANTILE_NO_UNROLL
    for (int64_t at = 0; at < keys.size; at += kRun) {
      // Each run is a part of a line, and so prefetches for a part of the rows.
      const int64_t part = static_cast<uint64_t>(at / kRun) % kRunsPerLine;
      _Pragma("GCC unroll 4") for (int64_t row = 0; row < kRowsPerRun; ++row) {
        prefetch_row(keys, ahead, key + part * kRowsPerRun + row, at * Format::kSize);
      }
      const std::byte* from = keys.data + (key * keys.stride + at * Format::kSize);
      SLANTILE_NO_UNROLL
      for (int64_t lane = 0; lane < 2 * V::kLanes; lane += V::kLanes) {
        V::transpose(Format{}, from + lane * keys.stride, keys.stride,
                     [&](int64_t i, typename V::Vec v)
                         SLANTILE_INLINE_LAMBDA { V::store(columns[i] + lane, v); });
      }
      _Pragma("GCC unroll 4") for (int64_t i = 0; i < kRun; ++i) {
        ukernel_step<V>([&](int64_t query)
                            SLANTILE_INLINE_LAMBDA { return few.q[query * kKeyBlock + at + i]; },
                        columns[i], acc);
      }
    }
    SLANTILE_UNROLL
    for (int64_t i = 0; i < int64_t{2} * kRows; ++i) {
      V::store(few.weights[i / 2] + first + key + i % 2 * V::kLanes, acc[i / 2][i % 2]);
    }
  }
}

/// Continues the chains of kVectors vectors of columns over some keys. The chains of the weights
/// come with the first columns, in pipes that the FMAs leave idle.
template <class V, class Format, int kRows, int kVectors, bool kFirst>
SLANTILE_LOCAL void add_values(const FewQueries& few, const KeyRows& values, const RowsAhead& ahead,
                               Range keys, int64_t col) {
  constexpr int64_t kBytes = int64_t{kVectors} * V::kLanes * Format::kSize;
  typename V::Vec acc[kVectors][kRows];
  typename V::Vec weights[kRows];
  const auto for_each_acc = [&](const auto& visit) SLANTILE_INLINE_LAMBDA {
    SLANTILE_UNROLL
    for (int64_t i = 0; i < int64_t{kVectors} * kRows; ++i) {
      visit(acc[i / kRows][i % kRows],
            few.sums + i % kRows * values.size + col + i / kRows * V::kLanes);
    }
  };
  for_each_acc([](auto& one, const float* at) SLANTILE_INLINE_LAMBDA { one = V::load(at); });
  SLANTILE_UNROLL
  for (int64_t query = 0; query < kRows; ++query) weights[query] = V::broadcast(few.weight[query]);
  SLANTILE_NO_UNROLL
  for (int64_t key = keys.begin; key < keys.end; ++key) {
    SLANTILE_UNROLL
    for (int64_t byte = 0; byte < kBytes; byte += kCacheLine) {
      prefetch_row(values, ahead, key, col * Format::kSize + byte);
    }
    const std::byte* row = values.data + (key * values.stride + col * Format::kSize);
    SLANTILE_UNROLL
    for (int64_t v = 0; v < kVectors; ++v) {
      accumulate_column<V, kRows, kKeyBlock>(
          few.weights[0] + key, V::load(Format{}, row + v * V::kLanes * Format::kSize), acc[v]);
    }
    SLANTILE_UNROLL
    for (int64_t query = 0; kFirst && query < kRows; ++query)
      weights[query] += V::broadcast(few.weights[query][key]);
  }
  for_each_acc([](const auto& one, float* at) SLANTILE_INLINE_LAMBDA { V::store(at, one); });
  SLANTILE_UNROLL
  for (int64_t query = 0; kFirst && query < kRows; ++query) few.weight[query] = weights[query][0];
}

/// A few keys at a time cross all the columns, so that memory is read in order.
template <class V, class Format, int kRows>
static void few_values_as(const FewQueries few, const KeyRows values, const RowsAhead ahead) {
  constexpr int kWide = V::kStridedAcc >= 16 || kRows <= 2 ? 4 : 2;
  constexpr int64_t kWideCols = int64_t{kWide} * V::kLanes;
  __builtin_memset(few.sums, 0, kRows * values.size * sizeof(float));
  __builtin_memset(few.weight, 0, kRows * sizeof(float));
  for (int64_t key = 0; key < values.count; key += kKeyGroup) {
    const Range keys{key, smaller(key + kKeyGroup, values.count)};
    int64_t col = values.size >= kWideCols ? kWideCols : V::kLanes;
    col == kWideCols ? add_values<V, Format, kRows, kWide, true>(few, values, ahead, keys, 0)
                     : add_values<V, Format, kRows, 1, true>(few, values, ahead, keys, 0);
    for (; col + kWideCols <= values.size; col += kWideCols) {
      add_values<V, Format, kRows, kWide, false>(few, values, ahead, keys, col);
    }
    for (; col < values.size; col += V::kLanes) {
      add_values<V, Format, kRows, 1, false>(few, values, ahead, keys, col);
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
  with_few(few, [&]<class Format>(Format /*format*/, auto rows) {
    few_values_as<V, Format, decltype(rows)::value>(few, values, ahead);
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
