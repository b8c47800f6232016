// The GEMM driver as other operators call it: with a context of their own, or a tile at a time.
#include "cpu/gemm/gemm.hpp"

#include <array>
#include <cmath>

#include "cpu/context.hpp"
#include "cpu/gemm/float_operands.hpp"
#include "cpu/gemm/int/operands.hpp"
#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

/// The schedule of a dense product.
struct Dense {
  Dense(int64_t rows, int64_t cols, int64_t depth)
      : run{.count = rows},
        segment{.rows = rows, .cols = cols, .depth = depth, .runs = {&run, 1}} {}

  RowRun run;
  Segment segment;
};

TEST(Gemm, RunsInsideAnotherParallelRegion) {
  constexpr int64_t kWorkers = 3;
  for_seeds(6, [](Random& random) {
    const int64_t m = random.between(1, 40);
    const int64_t k = random.between(1, 600);
    const int64_t n = random.between(1, 130);
    const DType dtype = random.pick(kFloatTypes);
    const Input a(random_values(random, dtype, m, k), dtype);
    const Input b(random_values(random, dtype, k, n), dtype, random.pick(kInputStorages));
    const Values expected = reference_matmul(a.values(), b.values(), {.a_type = dtype});
    const Plan plan = random_plan(random);
    const ConstBatch all_a = a.view();
    const ConstBatch all_b = b.view();
    for_each_isa([&] {
      const cpu::Context outer = cpu::default_context();
      const cpu::FloatOperands operands(outer.isa, all_a, all_b);

      // Each worker runs a whole GEMM, on a context of its own.
      const std::array<Output, kWorkers> wholes{{{m, n}, {m, n}, {m, n}}};
      std::array<cpu::Arena, kWorkers> arenas;
      outer.parallel_for(kWorkers, kWorkers, [&](int64_t worker, int64_t index) {
        const Batch out = wholes.at(index).view();
        Dense dense(m, n, k);
        cpu::Gemm(outer.isa, operands, {.out = out}, plan)
            .run({outer.isa, 1, arenas.at(worker)}, {&dense.segment, 1});
      });
      for (const Output& whole : wholes) EXPECT_TRUE(whole.holds(expected));

      // The workers share one GEMM, and take its tiles in an order of their own.
      const Output shared(m, n);
      const Batch out = shared.view();
      const cpu::Gemm gemm(outer.isa, operands, {.out = out}, plan);
      Dense dense(m, n, k);
      const Schedule schedule({&dense.segment, 1}, plan);
      const cpu::Scratch scratch = outer.arena.take(kWorkers, gemm.scratch_bytes());
      outer.parallel_for(schedule.size(), kWorkers, [&](int64_t worker, int64_t index) {
        gemm.run_tile(schedule.at(schedule.size() - 1 - index), scratch.of(worker));
      });
      EXPECT_TRUE(shared.holds(expected));
    });
  });
}

TEST(Gemm, TheEpilogueAppliesAGateAndAddsAResidual) {
  for_seeds(12, [](Random& random) {
    const int64_t m = random.between(1, 20);
    const int64_t k = random.between(1, 300);
    const int64_t n = random.between(1, 70);
    const DType out_type = random.pick(kFloatTypes);
    const Input a(random_values(random, DType::f32, m, k), DType::f32);
    const Input b(random_values(random, DType::f32, k, n), DType::f32);
    const Values gate = random_values(random, out_type, m, n);
    const Input residual(random_values(random, out_type, m, n), out_type,
                         random.pick(kOutputStorages));
    const Values addend = residual.values();
    Values expected = reference_matmul(a.values(), b.values(), {.a_type = DType::f32});
    for (size_t i = 0; i < expected.data.size(); ++i) {
      const float gated = expected.data[i] * std::max(gate.data[i], 0.0F);
      expected.data[i] = round_to(out_type, gated + addend.data[i]);
    }
    const Storage storage = random.pick(kOutputStorages);
    for_each_isa([&] {
      // The gate is the output itself, as when its product has just been written there.
      const Output result(gate, out_type, storage);
      const Batch out = result.view();
      const std::array<ConstBatch, 4> in{a.view(), b.view(), residual.view(), result.view()};
      const cpu::Context context = cpu::default_context();
      const cpu::FloatOperands operands(context.isa, in[0], in[1]);
      const cpu::Epilogue epilogue{.out = out,
                                   .beta = 1,
                                   .residual = &in[2],
                                   .gate = &in[3],
                                   .activation = Activation::relu};
      Dense dense(m, n, k);
      cpu::Gemm(context.isa, operands, epilogue, plan_with(Kernel::stream))
          .run(context, {&dense.segment, 1});
      EXPECT_TRUE(result.holds(expected));
    });
  });
}

TEST(Gemm, QuantisedOperandsComposeWithGroupsAndAGate) {
  constexpr int64_t kDepth = 600;
  constexpr int64_t kCols = 50;
  Random random(1);
  const Values activations = random_values(random, DType::f32, 11, kDepth);
  const QuantOutput x(QuantFormat::int8, 11, kDepth);
  quantize(Input(activations, DType::f32).view(), x);
  const Values gate = random_values(random, DType::f32, 11, kCols);
  // Rows 0 to 1 meet the second expert, and rows 2 to 10 the first.
  const std::array<RowRun, 2> runs{{{.row = 2, .count = 9}, {.row = 0, .count = 2}}};
  std::vector<PackedQuantized> experts;
  Values expected(11, kCols);
  for (const RowRun& run : runs) {
    const QuantOutput w(QuantFormat::int4, kCols, kDepth);
    quantize(Input(random_values(random, DType::f32, kCols, kDepth), DType::f32).view(), w);
    experts.emplace_back(ConstQuantized(w.view()));
    const Output all(11, kCols);
    quant_matmul(x.view(), experts.back().view(), all);
    expected.paste(run.row, 0, all.values().block(run.row, 0, run.count, kCols));
  }
  for_each_isa([&] {
    const Output result(gate, DType::f32);
    const Batch out = result.view();
    const ConstBatch gates = result.view();
    const cpu::Context context = cpu::default_context();
    const ConstQuantized rows = x.view();
    const std::array<PackedQuantizedView, 2> views{experts[0], experts[1]};
    const cpu::IntOperands operands(context.isa, rows, views);
    std::array<Segment, 2> segments{{{0, 9, kCols, operands.depth(), {runs.data(), 1}},
                                     {1, 2, kCols, operands.depth(), {&runs[1], 1}}}};
    cpu::Gemm(context.isa, operands, {.out = out, .gate = &gates}, plan_with(Kernel::stream))
        .run(context, segments);
    const Values got = result.values();
    for (size_t i = 0; i < got.data.size(); ++i) {
      const double silu = gate.data[i] / (1 + std::exp(-double{gate.data[i]}));
      ASSERT_NEAR(got.data[i], silu * expected.data[i], 1e-6 * std::abs(silu * expected.data[i]));
    }
  });
}

}  // namespace
}  // namespace slantile::rig
