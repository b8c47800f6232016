// The microkernel, which keeps a tile of accumulators in registers over one block of K. A panel of
// `b` stays in L1 while the rows of `a` pass it from L2.
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

/// Steps of K between bursts of prefetches.
inline constexpr int64_t kSteps = 4;

/// One step of K: the outer product of a word from each row of `a` and a row of `b`.
template <class V, class WordOfRow, size_t kRows, size_t kVectors>
SLANTILE_LOCAL void ukernel_step(const WordOfRow& word_of_row, const float* b,
                                 typename V::Vec (&acc)[kRows][kVectors]) {
  typename V::Vec row_of_b[kVectors];
  SLANTILE_UNROLL
  for (size_t v = 0; v < kVectors; ++v) row_of_b[v] = V::load(b + v * V::kLanes);
  SLANTILE_UNROLL
  for (size_t row = 0; row < kRows; ++row) {
    const typename V::Vec factor = V::broadcast(word_of_row(static_cast<int64_t>(row)));
    SLANTILE_UNROLL
    for (size_t v = 0; v < kVectors; ++v)
      acc[row][v] = V::accumulate(acc[row][v], factor, row_of_b[v]);
  }
}

template <class V, int kRows>
SLANTILE_LOCAL void panel_step(const float* a, const float* b,
                               typename V::Vec (&acc)[kRows][V::kNrVectors]) {
  constexpr int64_t kStepsAhead = 8;
  SLANTILE_UNROLL
  for (int64_t v = 0; V::kPrefetchPanel && v < V::kNrVectors; ++v) {
    prefetch(b + v * V::kLanes, kStepsAhead * kNr<V> * F32::kSize);
  }
  ukernel_step<V>([a](int64_t row) SLANTILE_INLINE_LAMBDA { return a[row * kPackedRow]; }, b, acc);
}

/// kLanes steps from one load of each row of `a`. Only one vector of `b` is live at a time.
template <class V, int kRows>
SLANTILE_LOCAL void multiply_by_elements(const float* a, const float* b,
                                         typename V::Vec (&acc)[kRows][V::kNrVectors]) {
  typename V::Vec factors[kRows];
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) factors[row] = V::load(a + row * kPackedRow);
  for_constants<V::kLanes>([&](auto step) SLANTILE_INLINE_LAMBDA {
    constexpr int kStep = decltype(step)::value;
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kNrVectors; ++v) {
      const typename V::Vec of_b = V::load(b + kStep * kNr<V> + v * V::kLanes);
      SLANTILE_UNROLL
      for (int64_t row = 0; row < kRows; ++row) {
        acc[row][v] = V::template accumulate_lane<kStep>(acc[row][v], factors[row], of_b);
      }
    }
  });
}

/// One block of the sum.
struct SumBlock {
  int64_t depth;
  int64_t acc_stride;
  bool first;
};

template <class V, int kRows>
static void ukernel_tile(const float* a, const float* b, float* totals, const SumBlock& block,
                         Lookahead& ahead, int64_t wanted_burst) {
  // Narrower vectors consume so few bytes in kSteps that one line at a time keeps up.
  const int64_t burst = V::kLanes >= 16 ? wanted_burst : 1;
  const int64_t stride = block.acc_stride;
  typename V::Vec acc[kRows][V::kNrVectors];
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kNrVectors; ++v) {
      if (v * V::kLanes * 4 % kCacheLine == 0) prefetch(totals + row * stride, v * V::kLanes * 4);
      acc[row][v] = V::zero();
    }
  }

  const float* const end = a + block.depth;
  while (ahead.count < burst && ahead.next != nullptr) ahead = *ahead.next;
  const int64_t lines = smaller(ahead.count / burst, block.depth / kSteps) * burst;
  const auto advance = [&]() SLANTILE_INLINE_LAMBDA {
    if constexpr (ByElement<V>) {
      static_assert(V::kLanes == kSteps);
      multiply_by_elements<V, kRows>(a, b, acc);
    } else {
      SLANTILE_UNROLL
      for (int64_t step = 0; step < kSteps; ++step) {
        panel_step<V, kRows>(a + step, b + step * kNr<V>, acc);
      }
    }
    a += kSteps;
    b += kSteps * kNr<V>;
  };
  SLANTILE_NO_UNROLL
  for (int64_t line = 0; line < lines; line += burst) {
    SLANTILE_NO_UNROLL
    for (int64_t i = 0; i < burst; ++i) {
      prefetch(ahead.base + static_cast<uintptr_t>(ahead.offsets[line + i]));
    }
    advance();
  }
  ahead.offsets += lines;
  ahead.count -= lines;
  const float* const end_of_steps = end - block.depth % kSteps;
  SLANTILE_NO_UNROLL
  while (a != end_of_steps) advance();
  SLANTILE_NO_UNROLL
  for (; a != end; ++a, b += kNr<V>) panel_step<V, kRows>(a, b, acc);

  const bool first = block.first;
  SLANTILE_UNROLL
  for (int64_t row = 0; row < kRows; ++row) {
    SLANTILE_UNROLL
    for (int64_t v = 0; v < V::kNrVectors; ++v) {
      add_block_sum<V>(totals + row * stride + v * V::kLanes, acc[row][v], first);
    }
  }
}

template <class V>
static void ukernel(const MicrokernelArgs& args) {
  Lookahead ahead = args.ahead;
  // With few rows there are few steps in which to fetch the next block of `b`, so bursts grow.
  const int64_t turns =
      ceil_div(args.rows, V::kMr) * ceil_div(args.cols, kNr<V>) * ceil_div(args.depth, kSteps);
  const int64_t burst = smaller(1 + (ahead.count - 1) / (turns + 1), 8);
  for (int64_t col = 0; col < args.cols; col += kNr<V>) {
    const float* b = reinterpret_cast<const float*>(args.b) + col * kPackedWords;
    for (int64_t row = 0; row < args.rows;) {
      const float* a = reinterpret_cast<const float*>(args.a) + row * kPackedRow;
      float* totals = reinterpret_cast<float*>(args.acc) + row * args.acc_stride + col;
      const int64_t rows = next_tile_size(args.rows - row, V::kMr);
      with_constant<V::kMr>(rows, [&](auto count) {
        for (int64_t k = 0; k < args.depth; k += kChainWords<V>) {
          const SumBlock block{smaller(kChainWords<V>, args.depth - k), args.acc_stride,
                               args.first && k == 0};
          ukernel_tile<V, decltype(count)::value>(a + k, b + k * kNr<V>, totals, block, ahead,
                                                  burst);
        }
      });
      row += rows;
    }
  }
}

}  // namespace slantile::cpu
