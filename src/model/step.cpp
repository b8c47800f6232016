#include "model/step.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/attention/attention.hpp"
#include "cpu/gemm/block.hpp"

namespace slantile::model {
namespace {

/// Each row has at least a vector of room after it, and rows spread over the cache sets.
Matrix take_matrix(cpu::Carver& memory, int64_t rows, int64_t cols, DType dtype = DType::f32) {
  const int64_t stride = cpu::padded_stride(cols + kBlockWidth);
  return Matrix::row_major(memory.take<std::byte>(rows * stride * size_of(dtype)), dtype, rows,
                           cols, stride);
}

/// `count` heads of one token, from head `first` on, as the rows of a matrix.
Matrix heads_of(const Matrix& tokens, int64_t token, int64_t first, int64_t count, int64_t size) {
  return Matrix::row_major(tokens.at(token, first * size), tokens.dtype, count, size);
}

/// One row, as that many.
ConstMatrix repeated(const ConstMatrix& matrix, int64_t row, int64_t times) {
  return {matrix.at(row, 0), matrix.dtype, times, matrix.cols, 0, matrix.col_stride};
}

}  // namespace

Step::Step(const cpu::Context& context, const Model& model, int64_t most_tokens,
           cpu::Carver& memory)
    : context_(context),
      rowwise_(*context.isa.rowwise),
      model_(model),
      constants_(model.constants),
      sites_(context, model, most_tokens * model.most_chosen,
             most_tokens *
                 std::max({model.widest_input, model.most_inner, model.most_chosen * model.hidden}),
             memory),
      routing_(model, most_tokens, memory),
      embedding_(context.isa, model, memory),
      pieces_(memory.take<Piece>(most_tokens)),
      piece_of_(memory.take<const Piece*>(most_tokens)),
      hidden_(take_matrix(memory, most_tokens, model.hidden)),
      update_(take_matrix(memory, most_tokens, model.hidden)),
      cos_(take_matrix(memory, most_tokens, std::ssize(constants_.rope.frequencies))),
      sin_(take_matrix(memory, most_tokens, cos_.cols)),
      qkv_(take_matrix(memory, most_tokens,
                       (constants_.heads + 2 * constants_.kv_heads) * constants_.head_size)),
      queries_(
          take_matrix(memory, most_tokens, constants_.heads * constants_.head_size, model.dtype)),
      attended_(take_matrix(memory, most_tokens, queries_.cols)),
      expert_results_(take_matrix(
          memory, model.most_experts > 0 ? most_tokens * model.most_chosen : 0, model.hidden)),
      gate_up_(memory.take<float>(most_tokens *
                                  (2 * model.most_inner + model.most_chosen * 2 * kBlockWidth))) {}

/// Also numbers the rows, and makes each token's RoPE tables.
void Step::embed() {
  embedding_.pack_factors();
  rows_ = 0;
  int64_t logit_rows = 0;
  for (Piece& piece : chunk_) {
    piece.row = rows_;
    piece.logit_row = std::exchange(logit_rows, logit_rows + piece.logit_rows);
    for (const int64_t token : piece.tokens) {
      embedding_.look_up(token, rows_of(hidden_, {rows_, rows_ + 1}));
      rowwise_.rope_table(static_cast<double>(piece.position + rows_ - piece.row),
                          constants_.rope.frequencies.data(), constants_.rope.scale,
                          Vector::contiguous(cos_.at(rows_, 0), DType::f32, cos_.cols),
                          Vector::contiguous(sin_.at(rows_, 0), DType::f32, sin_.cols));
      piece_of_[rows_++] = &piece;
    }
  }
}

void Step::run_normed(const Site& site, const ConstVector& norm, const Matrix& out,
                      const ExpertRows* experts) const {
  const auto write = [&](Range rows, const Matrix& to) {
    rowwise_.rms_norm(rows_of(hidden_, rows), to, {.weight = &norm, .eps = constants_.eps});
  };
  sites_.run(site, {rows_, write}, out, false, experts);
}

void Step::add_to_hidden(Range rows) const {
  const Matrix hidden = rows_of(hidden_, rows);
  context_.isa.kernels->epilogue({.acc = update_.at(rows.begin, 0),
                                  .acc_stride = update_.row_stride / update_.col_stride,
                                  .out = hidden,
                                  .alpha = constants_.residual_multiplier,
                                  .addend = hidden,
                                  .beta = 1});
}

void Step::add_output(const Site& site, const SiteInput& input) const {
  const Range all{0, rows_};
  if (constants_.residual_multiplier == 1)
    return sites_.run(site, input, rows_of(hidden_, all), true);
  sites_.run(site, input, rows_of(update_, all));
  for_each_band(context_, rows_, model_.hidden, [&](Range band) { add_to_hidden(band); });
}

/// Turns the queries and the keys, and puts the keys and the values in the cache. Attention reads
/// them from there, so a prompt sees what decoding will see.
void Step::store_keys(int64_t index, Range tokens) const {
  const Block& block = model_.blocks[static_cast<size_t>(index)];
  const int64_t heads = constants_.heads;
  const int64_t kv_heads = constants_.kv_heads;
  const int64_t size = constants_.head_size;
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    const Piece& piece = *piece_of_[token];
    const auto cached = [&](int64_t which) {
      const Matrix all = piece.cache->rows_of(index, which);
      Matrix own = all.block(piece.position + token - piece.row, 0, kv_heads, size);
      own.row_stride *= all.rows;
      return own;
    };
    const auto turn = [&](const Matrix& from, const std::optional<ConstVector>& norm,
                          const Matrix& to) {
      if (norm) rowwise_.rms_norm(from, from, {.weight = &*norm, .eps = constants_.eps});
      rowwise_.rope(from, repeated(cos_, token, from.rows), repeated(sin_, token, from.rows), to,
                    false);
    };
    turn(heads_of(qkv_, token, 0, heads, size), block.q_norm,
         heads_of(queries_, token, 0, heads, size));
    turn(heads_of(qkv_, token, heads, kv_heads, size), block.k_norm, cached(0));
    rowwise_.activate(Activation::none, heads_of(qkv_, token, heads + kv_heads, kv_heads, size),
                      nullptr, cached(1));
  }
}

/// With `only_for_logits`, only the tokens that get logits attend, and their results are adjacent.
void Step::attend(int64_t index, bool only_for_logits) const {
  const int64_t size = constants_.head_size;
  const auto queries_of = [&](const Piece& piece) {
    return only_for_logits ? piece.logit_rows : std::ssize(piece.tokens);
  };
  cpu::AttentionProblem problem{.sequences = std::ssize(chunk_),
                                .q_heads = constants_.heads,
                                .kv_heads = constants_.kv_heads,
                                .qk_size = size,
                                .v_size = size,
                                .q_type = model_.dtype,
                                .kv_type = model_.dtype,
                                .causal = true,
                                .window = model_.blocks[static_cast<size_t>(index)].window,
                                .scale = model_.attention_scale};
  for (const Piece& piece : chunk_) {
    problem.most_queries = std::max(problem.most_queries, queries_of(piece));
    problem.most_keys = std::max(problem.most_keys, piece.position + std::ssize(piece.tokens));
  }
  if (problem.most_queries == 0) return;
  cpu::attention(context_, problem, [&](int64_t sequence) {
    const Piece& piece = chunk_[static_cast<size_t>(sequence)];
    const int64_t tokens = std::ssize(piece.tokens);
    const int64_t queries = queries_of(piece);
    const auto cached = [&](int64_t which) {
      const Matrix all = piece.cache->rows_of(index, which);
      return cpu::ConstHeads{rows_of(all, {0, piece.position + tokens}), all.rows * all.row_stride};
    };
    return cpu::AttentionSequence{
        {queries_.block(piece.row + tokens - queries, 0, queries, size),
         size * queries_.col_stride},
        cached(0),
        cached(1),
        {attended_.block(only_for_logits ? piece.logit_row : piece.row, 0, queries, size),
         size * attended_.col_stride}};
  });
}

void Step::keep_only_logit_rows() {
  rows_ = 0;
  for (const Piece& piece : chunk_) {
    if (piece.logit_rows == 0) continue;
    std::memmove(hidden_.at(rows_, 0),
                 hidden_.at(piece.row + std::ssize(piece.tokens) - piece.logit_rows, 0),
                 static_cast<size_t>(piece.logit_rows * hidden_.row_stride));
    rows_ += piece.logit_rows;
  }
}

void Step::run_mlp(const Block& block) {
  const Router& router = block.router;
  const int64_t inner = block.down.front().inputs();
  const Matrix gate_up = Matrix::row_major(gate_up_, DType::f32, rows_ * router.chosen, 2 * inner,
                                           cpu::padded_stride(2 * inner));
  const auto write_gated = [&](Range rows, const Matrix& to) {
    const ConstMatrix up = gate_up.block(rows.begin, inner, rows.size(), inner);
    rowwise_.activate(constants_.activation, gate_up.block(rows.begin, 0, rows.size(), inner), &up,
                      to);
  };
  const SiteInput gated{gate_up.rows, write_gated};
  if (block.router_logits.empty()) {
    run_normed(block.gate_up, block.mlp_norm, gate_up);
    return add_output(block.down, gated);
  }

  run_normed(block.router_logits, block.mlp_norm, routing_.logits(router, rows_));
  const ExpertRows experts = routing_.route(context_, router, rows_);
  run_normed(block.gate_up, block.mlp_norm, gate_up, &experts);
  const ExpertRows in_order{experts.segments};
  sites_.run(block.down, gated, rows_of(expert_results_, {0, gate_up.rows}), false, &in_order);
  for_each_band(context_, rows_, router.chosen * model_.hidden, [&](Range band) {
    for (int64_t token = band.begin; token < band.end; ++token) {
      routing_.mix(context_.isa, router, token, expert_results_,
                   rows_of(update_, {token, token + 1}));
    }
    add_to_hidden(band);
  });
}

void Step::write_logits(const Matrix& logits) const {
  run_normed(model_.head, constants_.final_norm, logits);
  const float divisor = constants_.logits_divisor;
  if (divisor == 1) return;
  for_each_band(context_, logits.rows, logits.cols, [&](Range band) {
    for (int64_t row = band.begin; row < band.end; ++row) {
      auto* values = reinterpret_cast<float*>(logits.at(row, 0));
      std::for_each(values, values + logits.cols, [divisor](float& value) { value /= divisor; });
    }
  });
}

int64_t Step::run(int64_t count, const Matrix& logits, FunctionRef<void()> before_each_block) {
  chunk_ = {pieces_, static_cast<size_t>(count)};
  context_.parallel_for(1, 1, [&](int64_t /*worker*/, int64_t /*index*/) { embed(); });
  for (int64_t index = 0; index < std::ssize(model_.blocks); ++index) {
    const Block& block = model_.blocks[static_cast<size_t>(index)];
    before_each_block();
    run_normed(block.qkv, block.attention_norm, rows_of(qkv_, {0, rows_}));
    for_each_band(context_, rows_, qkv_.cols, [&](Range band) { store_keys(index, band); });
    // After the last block's keys and values, only the logits remain to be computed.
    const bool is_last = index + 1 == std::ssize(model_.blocks);
    attend(index, is_last);
    if (is_last) keep_only_logit_rows();
    if (rows_ == 0) return 0;
    const auto write_attended = [&](Range rows, const Matrix& to) {
      rowwise_.activate(Activation::none, rows_of(attended_, rows), nullptr, to);
    };
    add_output(block.out, {rows_, write_attended});
    run_mlp(block);
  }
  write_logits(rows_of(logits, {0, rows_}));
  return rows_;
}

}  // namespace slantile::model
