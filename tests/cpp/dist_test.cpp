// The tensor-parallel operators, with one thread as each rank. The Python tests cover real
// transports.
#include <atomic>
#include <thread>

#include "rig/rig.hpp"
#include "rig/world.hpp"
#include "schedule/chunks.hpp"

namespace slantile::rig {
namespace {

using dist::Group;
using dist::Progress;

World random_world(Random& random) {
  return {random.pick({1, 2, 2, 3, 4, 7}),
          random.pick({Progress::own, Progress::polled, Progress::caller}),
          random.pick<int64_t>({1000, 1 << 20})};
}

dist::Options random_options(Random& random) {
  dist::Options options{.timeout = 600};
  if (!random.one_in(5)) options.chunks = random.pick({1, 2, 3, 6, 14, 1000});
  return options;
}

Input random_input(Random& random, DType dtype, int64_t rows, int64_t cols) {
  return {random_values(random, dtype, rows, cols), dtype, random.pick(kInputStorages)};
}

Output random_output(Random& random, DType dtype, int64_t rows, int64_t cols) {
  return {Values(rows, cols, kNaN), dtype, random.pick(kOutputStorages)};
}

TEST(TensorParallel, AllGatherHasTheBitsOfOneMatmul) {
  for_seeds(80, [](Random& random) {
    const World world = random_world(random);
    const dist::Options shared = random_options(random);
    const DType dtype = random.pick(kFloatTypes);
    const int64_t k = random_size(random, 40);
    std::vector<Input> a;
    int64_t m = 0;
    for (int rank = 0; rank < world.ranks; ++rank) {
      m += a.emplace_back(random_input(random, dtype, random_size(random, 40), k)).view().rows;
    }
    Values all(m, k);
    for (int64_t row = 0; const Input& shard : a) {
      all.paste(std::exchange(row, row + shard.view().rows), 0, shard.values());
    }
    const uint64_t seed = random.bits();

    world.run([&](Group& group, size_t rank) {
      Random own(seed + rank);
      const int64_t n = random_size(own, 40);
      const Input b = random_input(own, dtype, k, n);
      const Input bias(random_values(own, dtype, 1, n), dtype);
      const Output out = random_output(own, own.pick(kFloatTypes), m, n);
      const Output gathered = random_output(own, dtype, m, k);
      std::vector<dist::Event> trace;
      dist::Options options = shared;
      options.bias = bias.vector();
      if (own.one_in(2)) options.trace = &trace;
      dist::all_gather_matmul(a[rank], b, {out.view(), gathered.view()}, group, options);
      EXPECT_TRUE(gathered.holds(all));
      EXPECT_TRUE(out.holds(reference_matmul(
          all, b.values(),
          {.out_type = out.view().dtype, .bias = bias.values(), .a_type = b.view().dtype})));
    });
  });
}

TEST(TensorParallel, ReductionsAddInRankOrder) {
  for_seeds(80, [](Random& random) {
    const World world = random_world(random);
    const dist::ReduceOptions shared{random_options(random),
                                     rightly_rounded(random.pick(kFloatTypes))};
    const DType dtype = random.pick(kFloatTypes);
    const DType out_type = random.pick(kFloatTypes);
    const bool wide = random.one_in(12);  // needs several tiles to add, and two rounds
    const int64_t m = wide ? 33 : random_size(random, 70);
    const int64_t n = wide ? 2100 : random_size(random, 40);
    const Input bias(random_values(random, dtype, 1, n), dtype);
    std::vector<Input> a;
    std::vector<Input> b;
    Values sum(m, n);
    for (int rank = 0; rank < world.ranks; ++rank) {
      const int64_t k = random_size(random, wide ? 2 : 30);
      const Values product = reference_matmul(
          a.emplace_back(random_input(random, dtype, m, k)).values(),
          b.emplace_back(random_input(random, dtype, k, n)).values(),
          {.out_type = world.ranks > 1 ? shared.wire_dtype : DType::f32, .a_type = dtype});
      for (size_t at = 0; at < sum.data.size(); ++at) {
        sum.data[at] = rank == 0 ? product.data[at] : sum.data[at] + product.data[at];
      }
    }
    const Values once = bias.values();
    for (size_t at = 0; at < sum.data.size(); ++at) {
      sum.data[at] = round_to(out_type, sum.data[at] + once.data[at % static_cast<size_t>(n)]);
    }
    const uint64_t seed = random.bits();

    world.run([&](Group& group, size_t rank) {
      Random own(seed + rank);
      std::vector<dist::Event> trace;
      dist::ReduceOptions options = shared;
      options.common.bias = bias.vector();
      if (own.one_in(2)) options.common.trace = &trace;
      const Output whole = random_output(own, out_type, m, n);
      dist::matmul_all_reduce(a[rank], b[rank], whole, group, options);
      EXPECT_TRUE(whole.holds(sum));

      const int64_t place = group.rank();
      const int64_t first = place * (m / world.ranks) + std::min(place, m % world.ranks);
      const int64_t rows = m / world.ranks + (place < m % world.ranks ? 1 : 0);
      const Output block = random_output(own, out_type, rows, n);
      dist::matmul_reduce_scatter(a[rank], b[rank], block, group, options);
      EXPECT_TRUE(block.holds(sum.block(first, 0, rows, n)));

      const int64_t all_or_none = place == world.ranks - 1 ? m : 0;
      const Output chosen = random_output(own, out_type, all_or_none, n);
      dist::matmul_reduce_scatter(a[rank], b[rank], chosen, group, options, all_or_none);
      EXPECT_TRUE(chosen.holds(sum.block(0, 0, all_or_none, n)));
    });
  });
}

TEST(TensorParallel, OneRanksErrorReachesAllAndTheGroupStaysUsable) {
  World{.ranks = 3}.run([](Group& group, size_t rank) {
    const Input a(Values(6, 4, 1), DType::bf16);
    const Input b(Values(4, 5, 1), DType::bf16);
    const Output out(6, 5);
    const auto reduce = [&](const ConstMatrix& left, const Matrix& into) {
      dist::matmul_all_reduce(left, b, into, group);
    };
    ConstMatrix integers = a;
    if (rank == 2) integers.dtype = DType::i16;
    EXPECT_TRUE(refuses(Error::Kind::type, {"rank 2", "int16"}, [&] { reduce(integers, out); }));
    EXPECT_TRUE(refuses(Error::Kind::value, {"6 on rank 0", "5 on rank 1"}, [&] {
      const int64_t m = rank == 1 ? 5 : 6;
      reduce(a.view().block(0, 0, m, 4), out.view().block(0, 0, m, 5));
    }));
    EXPECT_TRUE(refuses(Error::Kind::value, {"out has 6 rows", "expected 18"},
                        [&] { dist::all_gather_matmul(a, b, out, group); }));
    EXPECT_TRUE(refuses(Error::Kind::value, {"rank 1", "no input"}, [&] {
      if (rank == 1) dist::refuse(group, Error(Error::Kind::value, "no input"));
      reduce(a, out);
    }));
    EXPECT_TRUE(out.holds(Values(6, 5, kNaN)));

    const Output tall(18, 5);
    const auto gather = [&] {
      const auto outputs = [&](int64_t /*rows*/) {
        return dist::GatherOutputs{(rank == 0 ? out : tall).view()};
      };
      dist::all_gather_matmul(a, b, outputs, group, {.chunks = 9});
    };
    if (rank == 0) {
      EXPECT_TRUE(refuses(Error::Kind::value, {"[18, 5]"}, gather));
    } else {
      gather();
      EXPECT_TRUE(tall.holds(Values(18, 5, 4)));
    }
    reduce(a, out);
    EXPECT_TRUE(out.holds(Values(6, 5, 12)));
  });
}

TEST(TensorParallel, AllReduceGathersSoonerAfterLongProducts) {
  SKIP_IF_SCALED_DOWN();
  // Each chunk has enough work for a lag of two, where small products have one of three.
  constexpr int64_t kM = 1536;
  constexpr int64_t kK = 2048;
  constexpr int64_t kN = 3072;
  Values left(kM, kK);
  Values expected(kM, kN);
  for (int64_t row = 0; row < kM; ++row) {
    left(row, row) = static_cast<float>(row);
    for (int64_t col = 0; col < kN; ++col) expected(row, col) = 3 * left(row, row);
  }
  const Input a(left, DType::f32);
  World{}.run([&](Group& group, size_t rank) {
    const Input b(Values(kK, kN, static_cast<float>(rank + 1)), DType::f32);
    const Output out(kM, kN);
    dist::matmul_all_reduce(a, b, out, group, {{.chunks = 8}});
    EXPECT_TRUE(out.holds(expected));
  });
}

TEST(TensorParallel, AMissingRankEndsInATimeout) {
  World{}.run([](Group& group, size_t rank) {
    if (rank == 1) return;
    const Input a(Values(2, 2, 1), DType::f32);
    const Output out(2, 2);
    const auto call = [&] { dist::matmul_all_reduce(a, a, out, group, {{.timeout = 0.01}}); };
    EXPECT_TRUE(refuses(Error::Kind::device, {"timed out", "rank 1"}, call));
    EXPECT_TRUE(refuses(Error::Kind::device, {"unusable"}, call));
  });
}

TEST(TensorParallel, NoProgressThreadCallsATransportThatForbidsIt) {
  const auto body = [](Group& group, size_t /*rank*/) {
    const Input a(Values(64, 64, 1), DType::f32);
    const Output out(64, 64);
    dist::matmul_all_reduce(a, a, out, group, {{.chunks = 32}});
  };
  EXPECT_EQ(World{.progress = Progress::caller}.run(body), 0);
}

TEST(Chunks, ShortBlocksOfManyRanksShareProducts) {
  const std::vector<int64_t> blocks(64, 32);
  const BlockChunks chunks(blocks, 8);
  for (const int rank : {0, 13, 63}) {
    std::vector<Range> pieces = chunks.remote_pieces(rank);
    EXPECT_EQ(pieces.front().begin, (rank + 1) % 64 * 32);
    pieces.push_back(chunks.block(rank));
    const std::vector<Step> steps = chunks.steps(pieces);
    EXPECT_LE(steps.size(), 9U);
    EXPECT_EQ(steps.back().pieces_done, 64);
  }
}

TEST(Chunks, TaperCoversTheRowsAndNeverOutgrowsItsFirst) {
  for (int64_t rows = 1; rows < 3000; rows += 1 + rows / 50) {
    for (int64_t count = 1; count <= std::min<int64_t>(rows, 12); ++count) {
      const std::vector<Range> chunks = tapered_chunks(rows, count, 1 + rows % 70);
      int64_t next = 0;
      for (const Range& chunk : chunks) {
        ASSERT_TRUE(chunk.begin == next && !chunk.empty() && chunk.size() <= chunks[0].size());
        next = chunk.end;
      }
      ASSERT_EQ(next, rows);
    }
  }
}

}  // namespace
}  // namespace slantile::rig
