// The paths of the quantised kernels that the CPU's cases are too small or too unaligned to reach.
#include "rig/quant.hpp"

#include "base/math.hpp"
#include "cuda/quant/planner.hpp"
#include "emulators/cuda/runtime.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

QuantFormat weights_for(QuantFormat x) { return x == QuantFormat::mxfp4 ? x : QuantFormat::int4; }

Problem problem_for(QuantFormat format, int64_t m, int64_t k, int64_t n) {
  return {.m = m,
          .k = k,
          .n = n,
          .op = Operator::quant_matmul,
          .a_format = format,
          .b_format = weights_for(format)};
}

std::vector<Plan> each_kernel(QuantFormat format) {
  return cuda::candidates({}, problem_for(format, 1, 1, 1));
}

TEST(CudaQuantMatmul, EachKernelOnEveryWayToFetch) {
  Random random(1);
  for (const QuantFormat format : kQuantFormats) {
    for (const auto& [m, k, n] : {std::array{17, 2336, 40}, {130, 672, 136}, {33, 77, 19}}) {
      const Codes x = random_codes(random, format, m, k);
      const Codes w = random_codes(random, weights_for(format), n, k);
      const Values expected = reference_quant_matmul(x, w);
      for (const Plan& plan : each_kernel(format)) {
        const std::array<Output, 2> outs{{{m, n}, {m, n}}};
        const QuantInput plain(w);
        cuda::quant_matmul({nullptr, 2}, QuantInput(x), plain.view(), outs[0], {.plan = plan});
        cuda::quant_matmul({nullptr, 2}, QuantInput(x), pack(plain.view()), outs[1],
                           {.plan = plan});
        for (const Output& out : outs)
          EXPECT_TRUE(out.holds(expected)) << name_of(format) << " " << m << " " << to_string(plan);
      }
    }
  }
}

TEST(CudaQuantMatmul, AccumulatorsNeverOverflow) {
  // Each is past what 32 bits hold of codes times 16: in all, and in one warp's segment.
  for (const auto& [m, k] : {std::pair{33, 1 << 17}, {1, 1 << 20}}) {
    const QuantInput x(uniform_codes(QuantFormat::int4, 1, k, 0x88));
    ConstQuantized rows = x;
    rows.codes.rows = rows.scales.rows = m;
    rows.codes.row_stride = rows.scales.row_stride = 0;
    const Output out(m, 1);
    cuda::quant_matmul({}, rows, x.view(), out);
    EXPECT_TRUE(out.holds(Values(m, 1, 64.0F * static_cast<float>(k))));
  }
}

TEST(CudaQuantMatmul, EveryCandidateGivesTheSameBits) {
  Random random(1);
  for (const QuantFormat format : kQuantFormats) {
    const Codes x = random_codes(random, format, 130, 64);
    const Codes w = random_codes(random, weights_for(format), 136, 64);
    const Values expected = reference_quant_matmul(x, w);
    const std::vector<Plan> plans = cuda::candidates({}, problem_for(format, 130, 64, 136));
    EXPECT_EQ(plans.at(0), cuda::plan({}, problem_for(format, 130, 64, 136)));
    EXPECT_EQ(plans.at(1).kernel, Kernel::stream);
    for (const Plan& plan : plans) {
      if (plan != plans[1] && !in_sample()) continue;
      const Output out(130, 136);
      cuda::quant_matmul({}, QuantInput(x), QuantInput(w).view(), out, {.plan = plan});
      EXPECT_TRUE(out.holds(expected)) << name_of(format) << " " << to_string(plan);
    }
  }
}

TEST(CudaQuantMatmul, AFewRowsFillAnH100) {
  const cuda::Gpu h100{.multiprocessors = 132};
  for (const QuantFormat format : kQuantFormats) {
    for (int64_t m = 1; m <= 1024; ++m) {
      const Plan plan = cuda::quant_model_plan(h100, problem_for(format, m, 4096, 4096), false);
      EXPECT_GE(ceil_div(m, plan.tile_m) * ceil_div(4096, plan.tile_n), 128) << m;
      EXPECT_EQ(plan.kernel, m > 512 ? Kernel::tiled : Kernel::stream) << m;
    }
  }
}

TEST(CudaQuantMatmul, RefusesPlansAndFormatsWithoutAKernel) {
  const auto refused = [](std::initializer_list<std::string_view> words, int64_t k,
                          const Plan& plan) {
    const QuantInput x(uniform_codes(QuantFormat::int4, 1, k, 0x88));
    return refuses(Error::Kind::value, words,
                   [&] { cuda::quant_matmul({}, x, x.view(), Output(1, 1), {.plan = plan}); });
  };
  EXPECT_TRUE(
      refused({"tiled 64x64", "stream 16x32", "tiled 128x128"}, 8, {.tile_m = 64, .tile_n = 64}));
  EXPECT_TRUE(refused({"group"}, 8, {.tile_m = 128, .tile_n = 128, .group = 0}));
  // The tiled kernel's accumulators would overflow.
  EXPECT_TRUE(refused({"131072", "expected stream"}, 1 << 17, {.tile_m = 128, .tile_n = 128}));
  EXPECT_TRUE(refuses(Error::Kind::value, {"no CUDA kernel", "int8 x int8"},
                      [] { cuda::check_has_quant_kernel(QuantFormat::int8, QuantFormat::int8); }));
}

TEST(CudaQuantMatmul, IsTunedForItsFormatsAndLayout) {
  const Problem problem = problem_for(QuantFormat::int8, 2, 40, 9);
  const QuantInput x(uniform_codes(QuantFormat::int8, 2, 40, 1));
  const QuantInput w(uniform_codes(QuantFormat::int4, 9, 40, 0x11));
  const Output out(2, 9);
  setenv("SLANTILE_AUTOTUNE", "1", 1);
  cuda::quant_matmul({}, x, w.view(), out);
  unsetenv("SLANTILE_AUTOTUNE");
  EXPECT_TRUE(out.holds(Values(2, 9, 40)));
  EXPECT_TRUE(cuda::plan({}, problem).tuned);

  Problem packed = problem_for(QuantFormat::mxfp4, 2, 40, 9);
  EXPECT_FALSE(cuda::plan({}, packed).tuned);
  packed.b_layout = Layout::nz;
  const Plan best = cuda::tune({}, packed);
  EXPECT_EQ(cuda::plan({}, packed), best);
}

TEST(CudaSameBits, Mxfp4RowsInEachKernel) {
  Random random(1);
  const auto operand = [&](int64_t rows) {
    Codes codes = random_codes(random, QuantFormat::mxfp4, rows, 2500);
    for (float& scale : codes.scales.data) scale = static_cast<float>(random.between(115, 130));
    return codes;
  };
  const Codes x = operand(34);
  const Codes w = operand(9);
  const QuantInput left(x);
  const Output tall(34, 9);
  const Output tiled(34, 9);
  cuda::quant_matmul({}, left, QuantInput(w).view(), tall);
  cuda::quant_matmul({}, left, QuantInput(w).view(), tiled,
                     {.plan = Plan{Kernel::tiled, 128, 128}});
  EXPECT_TRUE(tall.holds(tiled.values()));
  EXPECT_TRUE(close_to_float64(tiled.values(), reference_dequantize(x),
                               reference_dequantize(w).transposed()));
  ConstQuantized few = left;
  few.codes.rows = few.scales.rows = 5;
  const Output gemv(5, 9);
  cuda::quant_matmul({}, few, QuantInput(w).view(), gemv);
  EXPECT_TRUE(gemv.holds(tiled.values().block(0, 0, 5, 9)));
}

/// With more tokens than blocks, in two runs that are not evenly spaced.
void expect_transform(int device, DType dtype, int64_t run, int64_t m, int64_t n, bool has_p2) {
  Random random(1);
  const Values x = random_values(random, dtype, 2 * run * m, n);
  const Values p1 = random_values(random, dtype, m, m);
  const Values p2 = has_p2 ? random_values(random, dtype, n, n) : Values();
  Values apart((2 * run + 1) * m, n, kNaN);
  for (const int64_t i : {0, 1})
    apart.paste(i * (run + 1) * m, 0, x.block(i * run * m, 0, run * m, n));
  const Input memory(apart, dtype);
  const int64_t stride = m * n * size_of(dtype);
  const ConstBatch tokens(memory.view().block(0, 0, m, n),
                          {{2, (run + 1) * stride}, {run, stride}});
  for (const QuantFormat format : {QuantFormat::int4, QuantFormat::mxfp4}) {
    const QuantOutput out(format, 2 * run, m * n);
    cuda::flat_quant({nullptr, device}, tokens, Input(p1, dtype), Input(p2, dtype), out);
    EXPECT_TRUE(out.holds(reference_quantize(reference_transform(x, p1, p2, dtype), format)))
        << name_of(format) << " " << m << " x " << n;
  }
}

TEST(CudaFlatQuant, BlocksTakeSeveralTokens) {
  expect_transform(1, DType::bf16, 9, 40, 32, true);
  expect_transform(1, DType::f16, 9, 33, 24, false);
  expect_transform(emulator::kCrampedDevice, DType::f32, 5, 12, 16, true);
}

TEST(CudaFlatQuant, WhatDoesNotFitComesInBands) {
  expect_transform(2, DType::bf16, 4, 65, 201, true);
  expect_transform(2, DType::f16, 1, 233, 136, false);
}

}  // namespace
}  // namespace slantile::rig
