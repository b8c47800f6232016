#include "slantile/rowwise.hpp"

#include <algorithm>

#include "capi/arguments.hpp"
#include "capi/status.hpp"

using namespace slantile;
using namespace slantile::capi;

namespace {

static_assert(SLANTILE_ACTIVATION_TANH == static_cast<int>(Activation::tanh));
static_assert(SLANTILE_ROPE_LONGROPE == static_cast<int>(RopeType::longrope));

std::vector<double> factors_of(const double* factors, int64_t count) {
  if (factors == nullptr) return {};
  ops::check_size("factor_count", count);
  return {factors, factors + count};
}

RopeParameters parameters_of(const slantile_rope_parameters& p) {
  const RopeParameters defaults;
  const auto or_default = [](double value, double otherwise) {
    return value != 0 ? value : otherwise;
  };
  return {
      .rope_type = enumerator("parameters", ".rope_type", p.rope_type, RopeType::longrope),
      .rope_theta = or_default(p.rope_theta, defaults.rope_theta),
      .partial_rotary_factor = or_default(p.partial_rotary_factor, defaults.partial_rotary_factor),
      .factor = p.factor,
      .max_position_embeddings = p.max_position_embeddings,
      .original_max_position_embeddings = p.original_max_position_embeddings,
      .seq_len = p.seq_len,
      .low_freq_factor = p.low_freq_factor,
      .high_freq_factor = p.high_freq_factor,
      .beta_fast = or_default(p.beta_fast, defaults.beta_fast),
      .beta_slow = or_default(p.beta_slow, defaults.beta_slow),
      .mscale = p.mscale,
      .mscale_all_dim = p.mscale_all_dim,
      .truncate = p.no_truncate == 0,
      .attention_factor = p.attention_factor,
      .short_factor = factors_of(p.short_factor, p.factor_count),
      .long_factor = factors_of(p.long_factor, p.factor_count)};
}

}  // namespace

slantile_status slantile_rms_norm(slantile_matrix x, slantile_matrix out,
                                  const slantile_vector* weight, float eps, float weight_offset) {
  return guarded([&] {
    rms_norm(matrix_of("x", x), matrix_of("out", out),
             {vector_of("weight", weight), eps, weight_offset});
  });
}

slantile_status slantile_layer_norm(slantile_matrix x, slantile_matrix out,
                                    const slantile_vector* weight, const slantile_vector* bias,
                                    float eps) {
  return guarded([&] {
    layer_norm(matrix_of("x", x), matrix_of("out", out),
               {vector_of("weight", weight), vector_of("bias", bias), eps});
  });
}

slantile_status slantile_softmax(slantile_matrix x, slantile_matrix out) {
  return guarded([&] { softmax(matrix_of("x", x), matrix_of("out", out)); });
}

slantile_status slantile_log_softmax(slantile_matrix x, slantile_matrix out) {
  return guarded([&] { log_softmax(matrix_of("x", x), matrix_of("out", out)); });
}

slantile_status slantile_activate(int function, slantile_matrix x, const slantile_matrix* up,
                                  slantile_matrix out) {
  return guarded([&] {
    const Activation which = enumerator("function", "", function, Activation::tanh);
    const ConstMatrix from = matrix_of("x", x);
    const Matrix to = matrix_of("out", out);
    up != nullptr ? activate(which, from, matrix_of("up", *up), to) : activate(which, from, to);
  });
}

slantile_status slantile_rope(slantile_batch x, slantile_batch cos, slantile_batch sin,
                              slantile_batch out, int interleaved) {
  return guarded([&] {
    const InputBatch rows("x", x);
    const InputBatch cosines("cos", cos);
    const InputBatch sines("sin", sin);
    const OutputBatch to("out", out);
    rope(rows.view(), cosines.view(), sines.view(), to.view(), {interleaved != 0});
  });
}

slantile_status slantile_rope_table(slantile_vector positions, slantile_vector frequencies,
                                    slantile_matrix cos, slantile_matrix sin, double scale) {
  return guarded([&] {
    rope_table(vector_of("positions", positions), vector_of("frequencies", frequencies),
               matrix_of("cos", cos), matrix_of("sin", sin), scale);
  });
}

slantile_status slantile_rope_frequencies(int64_t head_dim, slantile_rope_parameters parameters,
                                          double* frequencies, int64_t* count, double* scale) {
  return guarded([&] {
    double& first = required("frequencies", frequencies);
    int64_t& pairs = required("count", count);
    double& factor = required("scale", scale);
    const RopeFrequencies result = rope_frequencies(head_dim, parameters_of(parameters));
    std::ranges::copy(result.frequencies, &first);
    pairs = std::ssize(result.frequencies);
    factor = result.scale;
  });
}
