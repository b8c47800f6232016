#include "slantile/rowwise.hpp"

#include <algorithm>

#include "capi/arguments.hpp"
#include "capi/status.hpp"

using namespace slantile;
using namespace slantile::capi;

static_assert(SLANTILE_ACTIVATION_TANH == static_cast<int>(Activation::tanh));
static_assert(SLANTILE_ROPE_LONGROPE == static_cast<int>(RopeType::longrope));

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
    const RopeFrequencies result = rope_frequencies(head_dim, rope_parameters_of(parameters));
    std::ranges::copy(result.frequencies, &first);
    pairs = std::ssize(result.frequencies);
    factor = result.scale;
  });
}
