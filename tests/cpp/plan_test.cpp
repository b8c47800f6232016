// Plans, the tuner and its cache.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <vector>

#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

constexpr int64_t kScratchBound = 64 << 20;
constexpr Problem kProblem{.m = 40, .k = 70, .n = 128};

TEST(Plan, EveryCandidateGivesTheSameBits) {
  // Plans made for large problems have tiles much larger than the products that they run here.
  for (const Problem& problem : {kProblem,
                                 {.m = 1, .k = 4096, .n = 14336, .b_layout = Layout::col},
                                 {.m = 9, .k = 4096, .n = 4096},
                                 {.m = 2048, .k = 7168, .n = 16384}}) {
    for_each_isa([&] {
      for (const Plan& candidate : candidates(problem)) {
        if (!in_sample()) continue;
        ASSERT_TRUE(matmul_is_exact(
            {.m = std::min<int64_t>(problem.m, 27),
             .k = 21,
             .n = 128,
             .b_storage = problem.b_layout == Layout::col ? Storage::col : Storage::row,
             .plan = candidate}));
      }
    });
  }
}

constexpr Problem quant_problem(QuantFormat format, int64_t m, int64_t k, int64_t n,
                                Layout layout = Layout::col) {
  return {.m = m,
          .k = k,
          .n = n,
          .b_layout = layout,
          .op = Operator::quant_matmul,
          .a_format = format,
          .b_format = format == QuantFormat::int8 ? QuantFormat::int4 : format};
}

TEST(Plan, AnyPlanGivesQuantMatmulTheSameBits) {
  for_seeds(60, [](Random& random) {
    const Problem p = quant_problem(random.pick(kQuantFormats), random_size(random, 40),
                                    random_size(random, 2400), random_size(random, 70));
    const Codes x = random_codes(random, p.a_format, p.m, p.k);
    const Codes w = random_codes(random, p.b_format, p.n, p.k);
    const Values expected = reference_quant_matmul(x, w);
    const QuantInput left(x);
    const QuantInput right(w);
    for_each_isa([&] {
      for (const Plan& each : {random.pick(candidates(p)), random_plan(random)}) {
        const Output plain(p.m, p.n);
        const Output packed(p.m, p.n);
        quant_matmul(left, right.view(), plain, {.plan = each});
        quant_matmul(left, pack(right.view()), packed, {.plan = each});
        EXPECT_TRUE(plain.holds(expected)) << name_of(p.a_format) << " " << to_string(each);
        EXPECT_TRUE(packed.holds(expected)) << name_of(p.a_format) << " " << to_string(each);
      }
    });
  });
}

TEST(Plan, QuantMatmulRefusesBadPlansAndProblems) {
  const QuantInput x(uniform_codes(QuantFormat::int4, 2, 8, 1));
  const Output out(2, 2);
  Plan bad = plan(quant_problem(QuantFormat::int4, 2, 8, 2));
  bad.block_k = 100;
  EXPECT_TRUE(refuses(Error::Kind::value, {"block_k", "100", "256"},
                      [&] { quant_matmul(x, x.view(), out, {.plan = bad}); }));
  EXPECT_TRUE(out.holds(Values(2, 2, kNaN)));

  const auto refused = [](std::initializer_list<std::string_view> words, auto Problem::*field,
                          auto value) {
    Problem problem = quant_problem(QuantFormat::int8, 2, 8, 2);
    problem.*field = value;
    return refuses(Error::Kind::value, words, [&] { tune(problem); });
  };
  EXPECT_TRUE(refused({"a_format is mxfp4", "b_format is int4", "int8 x int4"}, &Problem::a_format,
                      QuantFormat::mxfp4));
  EXPECT_TRUE(refused({"b_format", "QuantFormat"}, &Problem::b_format,
                      static_cast<QuantFormat>(kFormatCount)));
  EXPECT_TRUE(refused({"batch is 2"}, &Problem::batch, 2));
  EXPECT_TRUE(refused({"2097152", "exact"}, &Problem::k, 1 << 21));
  EXPECT_TRUE(refused({"GiB"}, &Problem::n, int64_t{1} << 40));
}

TEST(Plan, CandidatesVaryTilesOrdersAndGroups) {
  const Problem problem{.m = 2048, .k = 7168, .n = 16384};
  const std::vector<Plan> plans = candidates(problem);
  EXPECT_EQ(plans.at(0), plan(problem));
  std::set<std::pair<int64_t, int64_t>> tiles;
  std::set<TileOrder> orders;
  std::set<int64_t> groups;
  for (const Plan& candidate : plans) {
    EXPECT_EQ(std::count(plans.begin(), plans.end(), candidate), 1) << to_string(candidate);
    tiles.emplace(candidate.tile_m, candidate.tile_n);
    orders.insert(candidate.order);
    groups.insert(candidate.group);
  }
  EXPECT_GT(tiles.size(), 2U);
  EXPECT_EQ(orders.size(), 3U);
  EXPECT_TRUE(groups.contains(4) && groups.contains(8));
}

TEST(Plan, AnyProblemGetsUsablePlansWithinTheScratchBound) {
  for_seeds(300, [](Random& random) {
    const auto size = [&] {
      return random.between(0, int64_t{1} << random.between(0, random.pick({14, 34})));
    };
    const auto layout = [&] { return static_cast<Layout>(random.between(0, 4)); };
    const Problem problem{size(),
                          size(),
                          size(),
                          random.pick(kFloatTypes),
                          {},
                          layout(),
                          layout(),
                          static_cast<Operator>(random.between(0, 2)),
                          random.pick({1, 1, 64})};
    set_isa(random.pick(isas()));
    set_num_threads(random.pick({1, 2, 7, 256}));
    const std::vector<Plan> plans = candidates(problem);
    for (const Plan& candidate : plans) {
      EXPECT_LE(candidate.scratch_bytes, kScratchBound) << to_string(candidate);
      EXPECT_LE(candidate.threads, get_num_threads()) << to_string(candidate);
    }
    EXPECT_TRUE(matmul_is_exact({.m = 3, .k = 3, .n = 3, .plan = random.pick(plans)}));
  });
}

TEST(Plan, AbsurdSizesAreRefusedOrHarmless) {
  for (int64_t Plan::*field : {&Plan::tile_m, &Plan::tile_n, &Plan::block_m, &Plan::block_n,
                               &Plan::block_k, &Plan::group, &Plan::threads}) {
    for (const int64_t value : {int64_t{1} << 20, int64_t{1} << 32, INT64_MAX - 255}) {
      if (!in_sample()) continue;
      Plan absurd = plan_with(Kernel::tiled);
      absurd.order = TileOrder::panel;
      absurd.*field = value;
      try {
        EXPECT_TRUE(matmul_is_exact({.m = 20, .k = 9, .n = 40, .plan = absurd}));
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), Error::Kind::value) << error.what();
      }
    }
  }
}

TEST(Plan, RefusesBadProblems) {
  EXPECT_TRUE(refuses(Error::Kind::value, {"-1"}, [] { plan({.m = 1, .k = -1, .n = 1}); }));
  EXPECT_TRUE(refuses(Error::Kind::type, {"int8"}, [] { candidates({1, 1, 1, DType::i8}); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {"-1"}, [] { tune({.m = -1, .k = 1, .n = 1}); }));
}

TEST(Plan, NamesParseBack) {
  for (const Operator op :
       {Operator::matmul, Operator::masked_bmm, Operator::grouped_matmul, Operator::quant_matmul}) {
    EXPECT_EQ(parse_operator(name_of(op)), op);
  }
  EXPECT_EQ(parse_layout("nz_transposed"), Layout::nz_transposed);
  EXPECT_EQ(parse_kernel("stream"), Kernel::stream);
  EXPECT_EQ(parse_tile_order("panel"), TileOrder::panel);
  EXPECT_TRUE(refuses(Error::Kind::value, {"Row", "col"}, [] { parse_layout("Row"); }));
}

// The processes of one test share a cache that starts empty.
class TuningProcess : public testing::Test {
 protected:
  [[nodiscard]] Child start(void (*body)(),
                            const std::string& setting = "SLANTILE_AUTOTUNE=0") const {
    return Child::fresh({"SLANTILE_CACHE_DIR=" + cache.path(), "SLANTILE_NUM_THREADS=1", setting},
                        body);
  }

  static void tune_problem() { EXPECT_TRUE(tune(kProblem).tuned); }
  static void expect_hit() { EXPECT_TRUE(plan(kProblem).tuned); }
  static void expect_miss() { EXPECT_FALSE(plan(kProblem).tuned); }

  // Whatever plan it finds must work.
  static void multiply() {
    EXPECT_LE(plan(kProblem).scratch_bytes, kScratchBound);
    const MatmulData data = random_data({.m = kProblem.m, .k = kProblem.k, .n = kProblem.n});
    const Output out(kProblem.m, kProblem.n);
    matmul(Input(data.a, DType::bf16), Input(data.b, DType::bf16), out);
    EXPECT_TRUE(out.holds(reference_matmul(data.a, data.b)));
  }

  TemporaryFolder cache;
};

TEST_F(TuningProcess, TheBestCandidateIsUsedAndSurvivesARestart) {
  EXPECT_TRUE(start(expect_miss).passes());
  EXPECT_TRUE(start([] {
                Trial last;
                Plan best = tune(kProblem, [&](const Trial& trial) {
                  EXPECT_EQ(trial.done, last.done + 1);
                  last = trial;
                });
                EXPECT_GT(last.done, 0);
                EXPECT_LE(last.done, last.total);
                EXPECT_EQ(plan(kProblem), best);
                multiply();
                best.tuned = false;
                const std::vector<Plan> plans = candidates(kProblem);
                EXPECT_EQ(std::count(plans.begin(), plans.end(), best), 1);
              }).passes());
  EXPECT_TRUE(start(expect_hit).passes());
  EXPECT_TRUE(start(multiply).passes());
}

TEST_F(TuningProcess, AnEntryServesOnlyItsOwnProblem) {
  EXPECT_TRUE(start([] {
                tune_problem();
                std::array<Problem, 8> others;
                others.fill(kProblem);
                others[0].m *= 8;
                ++others[1].k;
                ++others[2].n;
                others[3].dtype = DType::f16;
                others[4].dtype = DType::f32;
                others[4].b_dtype = DType::bf16;
                others[5].a_layout = Layout::col;
                others[6].b_layout = Layout::nz;
                others[7].op = Operator::grouped_matmul;
                for (const Problem& other : others)
                  EXPECT_FALSE(plan(other).tuned) << &other - others.data();
                set_num_threads(2);
                expect_miss();
                set_num_threads(1);
                const std::string tuned_isa = info().isa;
                for_each_isa([&] { EXPECT_EQ(plan(kProblem).tuned, info().isa == tuned_isa); });
              }).passes());
}

TEST_F(TuningProcess, AQuantisedEntryServesOnlyItsFormatsAndLayout) {
  EXPECT_TRUE(start([] {
                for (const QuantFormat format : kQuantFormats) {
                  for (const Layout layout : {Layout::col, Layout::nz}) {
                    Problem problem = quant_problem(format, 3, 70, 20, layout);
                    EXPECT_FALSE(plan(problem).tuned) << name_of(format) << " " << name_of(layout);
                    const Plan best = tune(problem);
                    problem.dtype = DType::f32;  // which this operator ignores
                    EXPECT_EQ(plan(problem), best);
                  }
                }
              }).passes());
}

TEST_F(TuningProcess, AutotuningReachesQuantMatmul) {
  EXPECT_TRUE(start(
                  [] {
                    const Output out(2, 9);
                    quant_matmul(
                        QuantInput(uniform_codes(QuantFormat::int8, 2, 40, 1)),
                        pack(QuantInput(uniform_codes(QuantFormat::int4, 9, 40, 0x11)).view()),
                        out);
                    EXPECT_TRUE(out.holds(Values(2, 9, 40)));
                    EXPECT_TRUE(plan(quant_problem(QuantFormat::int8, 2, 40, 9, Layout::nz)).tuned);
                  },
                  "SLANTILE_AUTOTUNE=1")
                  .passes());
}

TEST_F(TuningProcess, AnInterruptedRunStoresNothing) {
  EXPECT_TRUE(start([] {
                EXPECT_THROW(tune(kProblem, [](const Trial&) { throw std::logic_error("stop"); }),
                             std::logic_error);
                expect_miss();
              }).passes());
  EXPECT_TRUE(start(expect_miss).passes());
}

TEST_F(TuningProcess, ABrokenEntryIsAMiss) {
  ASSERT_TRUE(start(tune_problem).passes());
  ASSERT_EQ(cache.files().size(), 1U);
  const std::string file = cache.files().front();
  const std::string good = cache.read(file);
  std::vector<std::string> broken{"", std::string(good.size(), '\0'), std::string(1 << 20, '9')};
  for (size_t size = 1; size + 1 < good.size(); ++size) {
    if (in_sample()) broken.push_back(good.substr(0, size));
  }
  for (const std::string& text : broken) {
    cache.write(file, text);
    ASSERT_TRUE(start(expect_miss).passes()) << text.substr(0, 500);
  }
  EXPECT_TRUE(start(tune_problem).passes());
  EXPECT_TRUE(start(expect_hit).passes());
}

TEST_F(TuningProcess, AbsurdNumbersInAnEntryAreHarmless) {
  ASSERT_TRUE(start(tune_problem).passes());
  const std::string file = cache.files().at(0);
  const std::string good = cache.read(file);
  constexpr const char* kDigits = "0123456789";
  for (size_t at = good.find_first_of(kDigits); at != std::string::npos;) {
    const size_t end = good.find_first_not_of(kDigits, at);
    for (const char* number :
         {"0", "-256", "1048576", "9223372036854775552", "99999999999999999999"}) {
      if (!in_sample()) continue;
      const std::string text = std::string(good).replace(at, end - at, number);
      cache.write(file, text);
      ASSERT_TRUE(start(multiply).passes()) << text;
    }
    at = good.find_first_of(kDigits, end);
  }
}

// Permissions do not stop root, but nobody can make a folder below a file.
TEST_F(TuningProcess, WithoutAWritableFolderAPlanLastsForTheProcess) {
  cache.write("file", "");
  const std::string setting = "SLANTILE_CACHE_DIR=" + cache.path() + "/file/below";
  const auto tune_and_use = [] {
    expect_miss();
    tune_problem();
    expect_hit();
    multiply();
  };
  EXPECT_TRUE(start(tune_and_use, setting).passes());
  EXPECT_TRUE(start(expect_miss, setting).passes());
}

TEST_F(TuningProcess, FourWritersLoseNoEntry) {
  const auto tune_own_and_shared = [] {
    tune_problem();
    for (const int64_t k : {8, 9, 10})
      tune({.m = 8, .k = k, .n = std::stoll(std::getenv("OWN_N"))});
  };
  std::vector<Child> writers;
  for (const char* n : {"16", "17", "18", "19"})
    writers.push_back(start(tune_own_and_shared, std::string("OWN_N=") + n));
  for (const Child& writer : writers) EXPECT_TRUE(writer.passes());
  EXPECT_TRUE(start([] {
                expect_hit();
                for (int64_t i = 0; i < 12; ++i)
                  EXPECT_TRUE(plan({.m = 8, .k = 8 + i % 3, .n = 16 + i / 3}).tuned) << i;
              }).passes());
}

TEST_F(TuningProcess, AutotuningLeavesTheCallersOutputAlone) {
  EXPECT_TRUE(start(
                  [] {
                    const Output out(Values(200, 300, 1), DType::f32);
                    matmul(Input(Values(200, 8, 1), DType::bf16),
                           Input(Values(8, 300, 1), DType::bf16), out, {.beta = 1});
                    EXPECT_TRUE(out.holds(Values(200, 300, 9)));
                    EXPECT_TRUE(plan({.m = 200, .k = 8, .n = 300}).tuned);
                  },
                  "SLANTILE_AUTOTUNE=1")
                  .passes());
}

TEST_F(TuningProcess, AutotuningSkipsACallWithNoRows) {
  const auto multiply_nothing = [] {
    quant_matmul(QuantInput(uniform_codes(QuantFormat::int8, 0, 40, 1)),
                 QuantInput(uniform_codes(QuantFormat::int4, 9, 40, 1)).view(), Output(0, 9));
  };
  EXPECT_TRUE(start(multiply_nothing, "SLANTILE_AUTOTUNE=1").passes());
  EXPECT_TRUE(cache.files().empty());
}

TEST_F(TuningProcess, NothingIsTunedUnasked) {
  EXPECT_TRUE(start(multiply).passes());
  EXPECT_TRUE(cache.files().empty());
}

}  // namespace
}  // namespace slantile::rig
