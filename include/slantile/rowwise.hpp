// Norms, softmax, activations and rotary embeddings, on the CPU.
//
// A row of `out` follows from the same row of the inputs, with the same bits on every processor.
// Each operator computes in f32 and rounds once. Operands have any of the three types, and any
// strides but a blocked layout. Batches have equally many entries, all of one shape. `out` may be
// the very same view as an input of its shape, and must otherwise be apart from every input.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "slantile/activation.hpp"
#include "slantile/view.hpp"

#pragma GCC visibility push(default)
namespace slantile {

struct RmsNormOptions {
  std::optional<ConstVector> weight;
  float eps = 1e-6F;
  float weight_offset = 0;  ///< 1 for Gemma; it needs a weight
};

/// out = x / sqrt(mean(x^2) + eps) * (weight + weight_offset).
void rms_norm(const ConstBatch& x, const Batch& out, const RmsNormOptions& options = {});

struct LayerNormOptions {
  std::optional<ConstVector> weight;
  std::optional<ConstVector> bias;
  float eps = 1e-5F;
};

/// out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias.
void layer_norm(const ConstBatch& x, const Batch& out, const LayerNormOptions& options = {});

/// A row that holds NaN or +Inf, or nothing but -Inf, gives NaN.
void softmax(const ConstBatch& x, const Batch& out);
void log_softmax(const ConstBatch& x, const Batch& out);

/// out = function(x).
void activate(Activation function, const ConstBatch& x, const Batch& out);
/// out = function(x) * up, the gated product of SwiGLU and GeGLU.
void activate(Activation function, const ConstBatch& x, const ConstBatch& up, const Batch& out);

struct RopeOptions {
  /// Pair i is columns 2i and 2i + 1, as in GPT-J, rather than i and i + P, as in Llama.
  bool interleaved = false;
};

/// Turns P pairs (a, b) in each row of x [T, D] into (a cos - b sin, b cos + a sin), and copies the
/// columns from 2P on. The tables are [T, P]. A table of one entry serves every entry of x.
void rope(const ConstBatch& x, const ConstBatch& cos, const ConstBatch& sin, const Batch& out,
          const RopeOptions& options = {});

/// cos[t, i] = scale * cos(positions[t] * frequencies[i]), and likewise `sin`, computed in f64.
/// Both vectors are i32, i64 or of a floating-point type. No angle may exceed 2^40.
void rope_table(const ConstVector& positions, const ConstVector& frequencies, const Matrix& cos,
                const Matrix& sin, double scale = 1);

/// `plain` is what transformers calls "default".
enum class RopeType : uint8_t { plain, linear, dynamic, llama3, yarn, longrope };

/// The fields have the names and meanings of transformers' `rope_parameters`. Each type reads only
/// its own. A number without a default is absent while it is 0.
struct RopeParameters {
  RopeType rope_type = RopeType::plain;
  double rope_theta = 10000;
  double partial_rotary_factor = 1;
  /// yarn and longrope default to the ratio of the next two.
  double factor = 0;
  int64_t max_position_embeddings = 0;
  int64_t original_max_position_embeddings = 0;
  int64_t seq_len = 0;  ///< dynamic and longrope: the sequence's length so far
  double low_freq_factor = 0;
  double high_freq_factor = 0;
  double beta_fast = 32;
  double beta_slow = 1;
  double mscale = 0;
  double mscale_all_dim = 0;
  bool truncate = true;
  double attention_factor = 0;
  std::vector<double> short_factor;
  std::vector<double> long_factor;
};

/// The arguments for `rope_table`.
struct RopeFrequencies {
  std::vector<double> frequencies;  ///< in radians for each position, one for each pair
  double scale = 1;
};

/// theta^(-2i / d) under the scaling of `rope_type`, where d = head_dim * partial_rotary_factor.
RopeFrequencies rope_frequencies(int64_t head_dim, const RopeParameters& parameters = {});

}  // namespace slantile
#pragma GCC visibility pop
