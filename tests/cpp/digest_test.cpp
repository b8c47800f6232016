// Digests of seeded results of every operator. They must agree within a family, and with
// SLANTILE_TEST_DIGESTS=FILE they are written there, so that two builds can be compared.
#include <bit>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

/// Each random draw below is a statement of its own: compilers differ in the order of arguments.
class Digester {
 public:
  Digester() {
    for (int round = 0; round < 24; ++round) {
      add_products();
      add_dot();
      add_quantised(kQuantFormats.at(round % 3));
    }
  }

  [[nodiscard]] std::string text() const {
    std::ostringstream lines;
    for (const auto& [name, digest] : digests_) lines << name << ' ' << std::hex << digest << '\n';
    return lines.str();
  }

 private:
  void add(const std::string& name, const Values& values) {
    uint64_t& digest = digests_[name];
    for (const float value : values.data) {
      digest = Random(digest + std::bit_cast<uint32_t>(std::isnan(value) ? kNaN : value)).bits();
    }
  }

  void add_decoded(const std::string& name, const QuantOutput& q) {
    const Output out(q.view().rows(), q.view().cols);
    dequantize(q.view(), out);
    add(name, out.values());
  }

  Input input(DType dtype, int64_t rows, int64_t cols) {
    const Storage storage = random_.pick({Storage::row, Storage::col});
    return {random_values(random_, dtype, rows, cols), dtype, storage};
  }

  void add_products() {
    const Product p = random_product(random_, 20, 600, 70);
    const ProductData data = random_data(p);
    const Input a(data.a, p.a_type);
    const Input b(data.b, p.b_type, random_.pick({Storage::row, Storage::col}));
    const Input bias(data.bias, DType::f32);
    const Output out(data.out, p.out_type);
    matmul(a, Input(data.b, p.b_type, p.b_storage), out,
           {.bias = bias.vector(), .alpha = p.alpha, .beta = p.beta});
    add("matmul", out.values());

    const int64_t rows = random_.between(0, p.m);
    const ConstVector lengths = ConstVector::contiguous(&rows, DType::i64, 1);
    masked_bmm(stacked(a.view(), 1), b, stacked(out.view(), 1), {.lengths = lengths, .beta = 1});
    add("masked_bmm", out.values());
    grouped_matmul(a, stacked(b.view(), 1), lengths, out);
    add("grouped_matmul", out.values());
  }

  void add_dot() {
    const DType dtype = random_.pick(kFloatTypes);
    const int64_t n = random_.between(1, 3000);
    const Input x = input(dtype, 1, n);
    const Input y = input(dtype, 1, n);
    add("dot", Values(1, 1, dot(x.vector(), y.vector())));
  }

  void add_quantised(QuantFormat format) {
    const DType dtype = random_.pick(kFloatTypes);
    const int64_t tokens = random_.between(1, 9);
    const int64_t m = random_.between(1, 20);
    const int64_t n = random_.between(1, 40);
    const Input x = input(dtype, tokens * m, n);
    const Input p1 = input(dtype, m, m);
    const Input p2 = input(dtype, n, n);
    const QuantizeOptions options = random_options(random_, format);
    const QuantOutput xq(format, tokens, m * n);
    flat_quant(stacked(x.view(), tokens), p1, p2, xq, {options.clip_ratio, options.dst_max});
    add_decoded("flat_quant", xq);

    const QuantOutput wq(format == QuantFormat::mxfp4 ? format : QuantFormat::int4, 35, m * n);
    quantize(input(dtype, 35, m * n), wq);
    add_decoded("quantize", wq);
    const Output out(tokens, 35);
    quant_matmul(xq.view(), pack(ConstQuantized(wq.view())), out);
    add("quant_matmul", out.values());
  }

  Random random_{1};
  std::map<std::string, uint64_t> digests_;
};

TEST(Digests, AgreeWithinTheFamily) {
  if (cpu_misrounds_f16_ties()) GTEST_SKIP() << "this CPU misrounds f16 ties";
  std::string first;
  for_each_isa([&] {
    const std::string digests = Digester().text();
    if (first.empty()) first = digests;
    EXPECT_EQ(digests, first);
  });
  const char* file = std::getenv("SLANTILE_TEST_DIGESTS");
  if (file != nullptr && family_of(info().isa) == Family::fma) {
    EXPECT_TRUE(std::ofstream(file) << first << std::flush) << file;
  }
}

}  // namespace
}  // namespace slantile::rig
