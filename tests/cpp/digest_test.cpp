// Digests of seeded results of every operator, compared with stored ones. They hold on every
// processor, so a change of any result's bits fails here. It then needs an entry in the changelog.
#include <bit>
#include <cmath>
#include <map>

#include "rig/quant.hpp"
#include "rig/rig.hpp"
#include "rig/world.hpp"

namespace slantile::rig {
namespace {

/// By operator. Results from bf16 operands are kept apart, since they depend on the family.
using Digests = std::map<std::string, uint64_t>;

/// Each random draw below is a statement of its own: compilers differ in the order of arguments.
class Digester {
 public:
  Digester() {
    for (int round = 0; round < 24; ++round) {
      add_products(random_matmul_case(random_, 20, 600, 70));
      add_dot(random_.between(1, 3000));
      const int64_t m = random_.between(1, 20);
      const int64_t n = random_.between(1, 40);
      add_quantised(kQuantFormats.at(round % 3), random_.pick(kFloatTypes), m, n);
    }
    // Sizes past the blocks of K, the spans of `dot` and the strips of `flat_quant`.
    add_dot(70000);
    for (size_t round = 0; round < 3; ++round) {
      const DType dtype = kFloatTypes.at(round);
      for (const int64_t m : {1, 13}) {
        add_products({m, 2100, 35, dtype, dtype, dtype, Storage::row, Storage::col});
      }
      add_quantised(kQuantFormats.at(round), dtype, 33, 70);
      add_collectives(dtype);
    }
  }

  [[nodiscard]] const Digests& digests() const { return digests_; }

 private:
  void add(const std::string& name, DType dtype, const Values& values) {
    uint64_t& digest = digests_[dtype == DType::bf16 ? name + " bf16" : name];
    for (const float value : values.data) {
      digest = Random(digest + std::bit_cast<uint32_t>(std::isnan(value) ? kNaN : value)).bits();
    }
  }

  void add_decoded(const std::string& name, DType dtype, const QuantOutput& q) {
    const Output out(q.view().rows(), q.view().cols);
    dequantize(q.view(), out);
    add(name, dtype, out.values());
  }

  Input input(DType dtype, int64_t rows, int64_t cols) {
    const Storage storage = random_.pick({Storage::row, Storage::col});
    return {random_values(random_, dtype, rows, cols), dtype, storage};
  }

  void add_products(const MatmulCase& p) {
    const MatmulData data = random_data(p);
    const Input a(data.a, p.a_type);
    const Input b(data.b, p.b_type, random_.pick({Storage::row, Storage::col}));
    const Input bias(data.bias, DType::f32);
    const Output out(data.out, p.out_type);
    matmul(a, Input(data.b, p.b_type, p.b_storage), out,
           {.bias = bias.vector(), .alpha = p.alpha, .beta = p.beta});
    add("matmul", p.a_type, out.values());

    const int64_t rows = random_.between(0, p.m);
    const ConstVector lengths = ConstVector::contiguous(&rows, DType::i64, 1);
    masked_bmm(stacked(a.view(), 1), b, stacked(out.view(), 1), {.lengths = lengths, .beta = 1});
    add("masked_bmm", p.a_type, out.values());
    grouped_matmul(a, stacked(b.view(), 1), lengths, out);
    add("grouped_matmul", p.a_type, out.values());
  }

  void add_dot(int64_t n) {
    const DType dtype = random_.pick(kFloatTypes);
    const Input x = input(dtype, 1, n);
    const Input y = input(dtype, 1, n);
    add("dot", DType::f32, Values(1, 1, dot(x.vector(), y.vector())));
  }

  void add_quantised(QuantFormat format, DType dtype, int64_t m, int64_t n) {
    const int64_t tokens = random_.between(1, 9);
    const Input x = input(dtype, tokens * m, n);
    const Input p1 = input(dtype, m, m);
    const Input p2 = input(dtype, n, n);
    const QuantizeOptions options = random_options(random_, format);
    const QuantOutput xq(format, tokens, m * n);
    flat_quant(stacked(x.view(), tokens), p1, p2, xq, {options.clip_ratio, options.dst_max});
    add_decoded("flat_quant", dtype, xq);

    const QuantOutput wq(format == QuantFormat::mxfp4 ? format : QuantFormat::int4, 35, m * n);
    quantize(input(dtype, 35, m * n), wq);
    add_decoded("quantize", DType::f32, wq);
    quantize(input(dtype, tokens, m * n), xq);
    const Output out(tokens, 35);
    quant_matmul(xq.view(), pack(ConstQuantized(wq.view())), out);
    add("quant_matmul", DType::f32, out.values());
  }

  void add_collectives(DType dtype) {
    constexpr int kRanks = 3;
    constexpr int64_t kRows = 6;
    constexpr int64_t kCols = 20;
    std::vector<Input> a;
    std::vector<Input> b;
    std::vector<Output> gathered;
    std::vector<Output> scattered;
    std::vector<Output> reduced;
    for (int rank = 0; rank < kRanks; ++rank) {
      a.push_back(input(dtype, kRows, 300));
      b.push_back(input(dtype, 300, kCols));
      gathered.emplace_back(kRanks * kRows, kCols);
      scattered.emplace_back(kRows / kRanks, kCols);
      reduced.emplace_back(kRows, kCols);
    }
    World{kRanks}.run([&](dist::Group& group, size_t rank) {
      dist::all_gather_matmul(a[rank], b[rank], gathered[rank].view(), group);
      dist::matmul_reduce_scatter(a[rank], b[rank], scattered[rank], group);
      dist::matmul_all_reduce(a[rank], b[rank], reduced[rank], group);
    });
    for (size_t rank = 0; rank < kRanks; ++rank) {
      add("all_gather_matmul", dtype, gathered[rank].values());
      add("matmul_reduce_scatter", dtype, scattered[rank].values());
      add("matmul_all_reduce", dtype, reduced[rank].values());
    }
  }

  Random random_{1};
  Digests digests_;
};

Digests stored_digests(Family family) {
  Digests digests{
      {"all_gather_matmul", 0xa20276bb612314c8}, {"dot", 0x6b5e44dadb0f688b},
      {"flat_quant", 0x1d9f2786b222d5a9},        {"grouped_matmul", 0xe311aba06e09607b},
      {"masked_bmm", 0xd30a348793ddbcff},        {"matmul", 0x581549ba106840c2},
      {"matmul_all_reduce", 0xd162341ce3baf567}, {"matmul_reduce_scatter", 0xf9b05c0d22fa6e0d},
      {"quant_matmul", 0xab9d5d91080e80b1},      {"quantize", 0x59ca849a706fb464},
  };
  const std::map<Family, Digests> of_bf16{
      {Family::fma,
       {
           {"all_gather_matmul bf16", 0x17103fe29645fe6b},
           {"flat_quant bf16", 0xac0bac87d64b6fea},
           {"grouped_matmul bf16", 0xbbb07dee7c62bd50},
           {"masked_bmm bf16", 0x517a320651b46cf0},
           {"matmul bf16", 0xe9b5dc7be55319e5},
           {"matmul_all_reduce bf16", 0xdbacf2ac347db8c2},
           {"matmul_reduce_scatter bf16", 0x1ad228d7b120f119},
       }},
      {Family::amx,
       {
           {"all_gather_matmul bf16", 0x871ee24367b1fb94},
           {"flat_quant bf16", 0x19ffadb446cdff34},
           {"grouped_matmul bf16", 0x7d2e9dcbfc3876a9},
           {"masked_bmm bf16", 0xcb394c2a306167fc},
           {"matmul bf16", 0x581304c9c539a9ef},
           {"matmul_all_reduce bf16", 0xf06062dab5b3775e},
           {"matmul_reduce_scatter bf16", 0x5734a551611bd8ea},
       }},
  };
  digests.insert(of_bf16.at(family).begin(), of_bf16.at(family).end());
  return digests;
}

TEST(Digests, AreTheStoredOnes) {
  if (cpu_misrounds_f16_ties()) GTEST_SKIP() << "this CPU misrounds f16 ties";
  for_each_isa([] {
    const Digests stored = stored_digests(family_of(info().isa));
    const Digester digester;
    EXPECT_EQ(digester.digests().size(), stored.size());
    for (const auto& [name, digest] : digester.digests()) {
      EXPECT_TRUE(stored.contains(name) && stored.at(name) == digest)
          << "{\"" << name << "\", 0x" << std::hex << digest << "},";
    }
  });
}

}  // namespace
}  // namespace slantile::rig
