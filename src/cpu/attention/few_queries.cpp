#include "cpu/attention/few_queries.hpp"

#include <algorithm>
#include <array>

namespace slantile::cpu {
namespace {

KeyRows rows_of(const ConstMatrix& matrix) {
  return {matrix.data, matrix.row_stride, matrix.rows, matrix.cols};
}

RowsAhead ahead_of(const ConstMatrix& matrix, int64_t row) {
  return {
      reinterpret_cast<uintptr_t>(matrix.data) + static_cast<uintptr_t>(row * matrix.row_stride),
      matrix.row_stride};
}

bool is_readable_in_place(const ConstMatrix& matrix) {
  return matrix.col_stride == size_of(matrix.dtype) && matrix.cols % (kKeyGroup / 2) == 0;
}

}  // namespace

FewQueryAttention::FewQueryAttention(const Isa& isa, const AttentionProblem& problem,
                                     Carver& memory)
    : kernels_(*isa.kernels),
      problem_(problem),
      gemm_(isa, problem.q_type),
      q_(memory.take<float>(kMostHeads * kKeyBlock)),
      weights_(memory.take<float>(kFewQueries * kKeyBlock)),
      block_sums_(memory.take<float>(kFewQueries * problem.v_size)),
      sums_(memory.take<float>(kMostHeads * problem.v_size)),
      totals_(memory.take<QueryTotals>(kMostHeads)),
      staged_k_(memory.take<std::byte>(kKeyBlock * problem.qk_size * size_of(problem.kv_type))),
      staged_v_(memory.take<std::byte>(kKeyBlock * problem.v_size * size_of(problem.kv_type))),
      last_keys_(memory.take<std::byte>(kKeyGroup * problem.qk_size * size_of(problem.kv_type))) {}

bool FewQueryAttention::add_block(int64_t heads, const ConstMatrix& k, const ConstMatrix& v,
                                  const RowsAhead& next_keys) {
  const AttentionKernels& kernels = kernels_.attention;
  // The keys after the last whole group are taken with some before them, or else with zeros.
  const int64_t whole = k.rows - k.rows % kKeyGroup;
  const int64_t last = std::max<int64_t>(k.rows - kKeyGroup, 0);
  ConstMatrix last_group = k.block(last, 0, kKeyGroup, k.cols);
  if (whole == 0) {
    const Matrix staged = Matrix::row_major(last_keys_, k.dtype, kKeyGroup, k.cols);
    for (int64_t row = 0; row < k.rows; ++row) copy_row(k, row, staged.at(row, 0));
    std::fill(staged.at(k.rows, 0), staged.at(kKeyGroup, 0), std::byte{});
    last_group = staged;
  }

  std::array<float, kFewQueries> largest;
  std::array<float, kFewQueries> weight;
  const int64_t each = ceil_div(heads, ceil_div(heads, kFewQueries));
  for (int64_t head = 0; head < heads; head += each) {
    const FewQueries few{.count = std::min(each, heads - head),
                         .kv_type = k.dtype,
                         .q = q_ + head * kKeyBlock,
                         .weights = reinterpret_cast<float(*)[kKeyBlock]>(weights_),
                         .largest = largest.data(),
                         .weight = weight.data(),
                         .sums = block_sums_};
    const auto multiply_keys = [&] {
      kernels.few_products(few, rows_of(k.block(0, 0, whole, k.cols)), 0, ahead_of(v, 0));
      if (whole < k.rows) kernels.few_products(few, rows_of(last_group), last, ahead_of(v, last));
    };
    if (!gemm_.in_float_mode(multiply_keys)) return false;
    kernels.few_softmax(few, k.rows, problem_.scores());
    if (!gemm_.in_float_mode([&] { kernels.few_values(few, rows_of(v), next_keys); })) return false;
    kernels.few_join(few, v.cols, totals_ + head, sums_ + head * v.cols);
  }
  return true;
}

bool FewQueryAttention::run(const AttentionTile& tile, const Visibility& visibility) {
  const ConstMatrix k = tile.sequence.k[tile.kv_head];
  const ConstMatrix v = tile.sequence.v[tile.kv_head];
  const int64_t heads = tile.heads.size();
  if (tile.positions.size() > 1 || heads > kMostHeads || k.cols == 0 || k.cols > kSumBlock ||
      !is_readable_in_place(k) || !is_readable_in_place(v)) {
    return false;
  }
  // The heads of one position make a matrix.
  const auto by_head = [&](const auto& all) {
    auto matrix = all[tile.heads.begin].block(tile.positions.begin, 0, heads, all.first.cols);
    matrix.row_stride = all.stride;
    return matrix;
  };
  kernels_.gemm.pack_a(by_head(tile.sequence.q), q_, kKeyBlock);
  std::fill_n(totals_, heads, QueryTotals{});
  std::fill_n(sums_, heads * v.cols, 0.0F);

  const Range all = visibility.range(0);
  for (int64_t number = all.begin; number < all.end; number += kKeyBlock) {
    const Range block = all.piece(number, kKeyBlock);
    const RowsAhead next_keys =
        ahead_of(k, visibility.key(block.end < all.end ? block.end : number));
    if (!add_block(heads, visibility.rows_of(k, block, staged_k_),
                   visibility.rows_of(v, block, staged_v_), next_keys)) {
      return false;
    }
  }
  for (int64_t head = 0; head < heads; ++head) {
    kernels_.attention.few_normalize(totals_[head].weight, v.cols, sums_ + head * v.cols);
  }
  kernels_.epilogue({.acc = reinterpret_cast<const std::byte*>(sums_),
                     .acc_stride = v.cols,
                     .out = by_head(tile.sequence.out)});
  return true;
}

}  // namespace slantile::cpu
