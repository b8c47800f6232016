#include "ops/checks/products.hpp"
#include "base/buffer.hpp"
#include "capi/arguments.hpp"
#include "capi/status.hpp"
#include "slantile/dot.hpp"
#include "slantile/pack.hpp"

using namespace slantile;
using namespace slantile::capi;

namespace {

void multiply(const slantile_stream* stream, const ConstBatch& a, const ConstBatch& b,
              const Batch& out, const slantile_vector* bias, float alpha, float beta,
              const slantile_plan* plan) {
  const MatmulOptions options{vector_of("bias", bias), alpha, beta, plan_of(plan)};
  stream ? cuda::matmul(on(stream), a, b, out, options) : matmul(a, b, out, options);
}

}  // namespace

slantile_status slantile_matmul(const slantile_stream* stream, slantile_matrix a, slantile_matrix b,
                                slantile_matrix out, const slantile_vector* bias, float alpha,
                                float beta, const slantile_plan* plan) {
  return guarded([&] {
    multiply(stream, matrix_of("a", a), matrix_of("b", b), matrix_of("out", out), bias, alpha, beta,
             plan);
  });
}

slantile_status slantile_batch_matmul(const slantile_stream* stream, slantile_batch a,
                                      slantile_batch b, slantile_batch out,
                                      const slantile_vector* bias, float alpha, float beta,
                                      const slantile_plan* plan) {
  return guarded([&] {
    multiply(stream, InputBatch("a", a).view(), InputBatch("b", b).view(),
             OutputBatch("out", out).view(), bias, alpha, beta, plan);
  });
}

slantile_status slantile_masked_bmm(const slantile_stream* stream, slantile_batch a,
                                    slantile_batch b, slantile_batch out,
                                    const slantile_valid* valid, float alpha, float beta,
                                    const slantile_plan* plan) {
  return guarded([&] {
    const InputBatch all_a("a", a);
    const InputBatch all_b("b", b);
    const OutputBatch all_out("out", out);
    const ConstBatch each_b = b.count == 1 ? ConstBatch(all_b.view().first()) : all_b.view();
    const slantile_valid limits = valid != nullptr ? *valid : slantile_valid{};
    MaskedOptions options{.lengths = vector_of("lengths", limits.lengths),
                          .n_lengths = vector_of("n_lengths", limits.n_lengths),
                          .k_lengths = vector_of("k_lengths", limits.k_lengths),
                          .alpha = alpha,
                          .beta = beta,
                          .zero_invalid = limits.zero_invalid != 0,
                          .plan = plan_of(plan)};
    if (limits.mask != nullptr) options.mask = matrix_of("mask", *limits.mask);
    stream ? cuda::masked_bmm(on(stream), all_a.view(), each_b, all_out.view(), options)
           : masked_bmm(all_a.view(), each_b, all_out.view(), options);
  });
}

slantile_status slantile_grouped_matmul(const slantile_stream* stream, slantile_matrix a,
                                        slantile_batch b, slantile_vector group_sizes,
                                        slantile_matrix out, int zero_invalid,
                                        const slantile_plan* plan) {
  return guarded([&] {
    const ConstMatrix rows = matrix_of("a", a);
    const InputBatch all_b("b", b);
    const ConstVector sizes = vector_of("group_sizes", group_sizes);
    const Matrix to = matrix_of("out", out);
    const GroupedOptions options{zero_invalid != 0, plan_of(plan)};
    stream ? cuda::grouped_matmul(on(stream), rows, all_b.view(), sizes, to, options)
           : grouped_matmul(rows, all_b.view(), sizes, to, options);
  });
}

slantile_status slantile_dot(const slantile_stream* stream, int64_t n, const void* x, int64_t incx,
                             const void* y, int64_t incy, int dtype, float* result) {
  return guarded([&] {
    float& sum = required("result", result);
    const ConstVector xs = ops::blas_vector("x", n, x, incx, dtype_of("x", dtype));
    const ConstVector ys = ops::blas_vector("y", n, y, incy, xs.dtype);
    if (stream != nullptr) return cuda::dot(on(stream), xs, ys, result);
    sum = dot(xs, ys);
  });
}

slantile_status slantile_nz_bytes(int dtype, int64_t rows, int64_t cols, int64_t* bytes) {
  return guarded(
      [&] { required("bytes", bytes) = nz_bytes(dtype_of("the matrix", dtype), rows, cols); });
}

slantile_status slantile_to_nz(slantile_matrix from, void* to) {
  return guarded([&] { to_nz(matrix_of("x", from), to); });
}

slantile_status slantile_from_nz(const slantile_stream* stream, slantile_matrix from,
                                 slantile_matrix out) {
  return guarded([&] {
    const ConstMatrix z = matrix_of("z", from);
    const Matrix to = matrix_of("out", out);
    stream ? cuda::copy(on(stream), z, to) : from_nz(z, to);
  });
}

slantile_status slantile_pack(slantile_matrix b, slantile_matrix* packed) {
  return guarded([&] {
    slantile_matrix& result = required("packed", packed);
    const ConstMatrix from = matrix_of("b", b);
    ops::check_input("b", from);
    Buffer memory = allocate(nz_bytes(from.dtype, from.rows, from.cols));
    to_nz(from, memory.get());
    result = slantile_nz(memory.release(), b.dtype, b.rows, b.cols);
  });
}

void slantile_free(const void* data) {
  FreeBytes{}(static_cast<std::byte*>(const_cast<void*>(data)));
}
