#pragma once

#include <cstdint>
#include <span>

#include "model/embedding.hpp"
#include "model/model.hpp"
#include "model/routing.hpp"
#include "model/site.hpp"

namespace slantile::model {

/// Consecutive tokens of one sequence, within a chunk.
struct Piece {
  const KvCache* cache;
  std::span<const int64_t> tokens;
  int64_t position;    ///< of its first token in the sequence
  int64_t logit_rows;  ///< how many of its last tokens get logits
  int64_t row = 0;     ///< of its first token in the chunk
  int64_t logit_row = 0;
};

/// One pass of a chunk of tokens through the model. The calling thread runs the operators one after
/// another, each on the context's workers.
///
/// It writes keys and values beyond each cache's size, which must have room for them.
class Step {
 public:
  Step(const cpu::Context& context, const Model& model, int64_t most_tokens, cpu::Carver& memory);

  /// Room for the pieces of a chunk, which are at most its tokens.
  [[nodiscard]] Piece* pieces() const { return pieces_; }

  /// Runs the first `count` pieces, and writes the first rows of `logits`. Returns how many.
  int64_t run(int64_t count, const Matrix& logits, FunctionRef<void()> before_each_block);

 private:
  void embed();
  void store_keys(int64_t index, Range tokens) const;
  void attend(int64_t index, bool only_for_logits) const;
  void keep_only_logit_rows();
  void run_mlp(const Block& block);
  void write_logits(const Matrix& logits) const;

  /// Runs a site on the RMS norm of the hidden states.
  void run_normed(const Site& site, const ConstVector& norm, const Matrix& out,
                  const ExpertRows* experts = nullptr) const;
  /// Runs a dense site, and adds its output to the hidden states.
  void add_output(const Site& site, const SiteInput& input) const;
  void add_to_hidden(Range rows) const;

  const cpu::Context& context_;
  const cpu::RowwiseKernels& rowwise_;
  const Model& model_;
  const DecoderWeights& constants_;
  SiteRunner sites_;
  Routing routing_;
  Embedding embedding_;
  Piece* pieces_;
  const Piece** piece_of_;  ///< for each token

  // These have a row for each token that a chunk may have.
  Matrix hidden_;
  Matrix update_;  ///< what is to be added to `hidden_`
  Matrix cos_;
  Matrix sin_;
  Matrix qkv_;
  Matrix queries_;
  Matrix attended_;
  Matrix expert_results_;  ///< with a row for each choice of each token
  float* gate_up_;

  std::span<Piece> chunk_;
  int64_t rows_ = 0;  ///< that are in use
};

}  // namespace slantile::model
