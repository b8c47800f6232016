#include <memory>

#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

TEST(Nz, HasTheDocumentedLayoutAndComesBack) {
  for_seeds(300, [](Random& random) {
    const DType dtype = random.pick(kFloatTypes);
    const int64_t rows = random_size(random, 50);
    const int64_t cols = random_size(random, 50);
    const Flush flush = random.pick({Flush::front, Flush::back});
    const Input from(random_values(random, dtype, rows, cols), dtype, random.pick(kInputStorages),
                     flush);
    const Values values = from.values();

    const int64_t padded_rows = (rows + 15) / 16 * 16;
    Values blocks((cols + 15) / 16 * padded_rows, 16);
    for (int64_t col = 0; col < cols; col += 16) {
      blocks.paste(col / 16 * padded_rows, 0,
                   values.block(0, col, rows, std::min<int64_t>(16, cols - col)));
    }
    ASSERT_EQ(nz_bytes(dtype, rows, cols), std::ssize(blocks.data) * size_of(dtype));

    for_each_isa([&] {
      const Output memory(Values(blocks.rows, 16, kNaN), dtype, Storage::row, flush);
      const Matrix blocked = to_nz(from, memory.view().data);
      EXPECT_TRUE(memory.holds(blocks));
      const Output back(Values(rows, cols, kNaN), dtype, random.pick(kOutputStorages), flush);
      from_nz(blocked, back);
      EXPECT_TRUE(back.holds(values));
      const Output transposed(cols, rows, dtype);
      from_nz(blocked.transposed(), transposed);
      EXPECT_TRUE(transposed.holds(values.transposed()));
    });
  });
}

TEST(Nz, RefusesBadArguments) {
  const Input from(Values(4, 5, 1), DType::f16);
  const Output to(16, 16, DType::f16);
  const Output wider(4, 5, DType::f32);
  EXPECT_TRUE(refuses(Error::Kind::value, {"16", "5"}, [&] { from_nz(from, to); }));
  EXPECT_TRUE(refuses(Error::Kind::type, {"float32"}, [&] { from_nz(from, wider); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {"overlap"}, [&] { to_nz(to, to.view().data); }));
  EXPECT_TRUE(
      refuses(Error::Kind::value, {"overlap"}, [&] { from_nz(to.view().transposed(), to); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {"null"}, [&] { to_nz(from, nullptr); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {"-1"}, [] { nz_bytes(DType::f16, -1, 4); }));
  EXPECT_TRUE(refuses(Error::Kind::value, {}, [] { nz_bytes(DType::f16, INT64_MAX, INT64_MAX); }));
  EXPECT_TRUE(to.holds(Values(16, 16, kNaN)));
  EXPECT_TRUE(wider.holds(Values(4, 5, kNaN)));
}

TEST(Pack, OwnsItsCopy) {
  const MatmulData data = random_data({.m = 3, .k = 20, .n = 40});
  auto original = std::make_unique<PackedMatrix>(Input(data.b, DType::bf16));
  const PackedMatrix copy = *original;
  original.reset();
  const Output out(3, 40);
  matmul(Input(data.a, DType::bf16), copy, out);
  EXPECT_TRUE(out.holds(reference_matmul(data.a, data.b)));
}

TEST(Pack, ReportsAFailedAllocation) {
  SKIP_IF_SCALED_DOWN();  // a sanitizer ends the program instead
  const float one = 1;
  const ConstMatrix huge{reinterpret_cast<const std::byte*>(&one), DType::f32, 1 << 28, 1 << 28};
  EXPECT_TRUE(refuses(Error::Kind::memory, {}, [&] { pack(huge); }));
}

}  // namespace
}  // namespace slantile::rig
