// Offsets beyond 32 bits and sums beyond 16, in the operators whose own tests leave them out.
#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

/// Rows that lie more than 2^32 bytes apart.
class FarRows {
 public:
  FarRows(const Values& values, DType dtype)
      : memory_(values.rows * kStride), view_{memory_.data(), dtype,   values.rows,
                                              values.cols,    kStride, size_of(dtype)} {
    for (int64_t row = 0; row < values.rows; ++row) {
      memory_.open(row * kStride, values.cols * size_of(dtype));
      for (int64_t col = 0; col < values.cols; ++col) {
        store(dtype, values(row, col), view_.at(row, col));
      }
    }
  }

  [[nodiscard]] const Matrix& view() const { return view_; }

  [[nodiscard]] testing::AssertionResult holds(const Values& expected) const {
    Values got(view_.rows, view_.cols);
    for (int64_t i = 0; i < got.rows * got.cols; ++i) {
      got.data[i] = load(view_.dtype, view_.at(i / got.cols, i % got.cols));
    }
    return same_bits(got, expected);
  }

 private:
  static constexpr int64_t kStride = ((int64_t{1} << 31) + 64) * 2;
  SparseMemory memory_;
  Matrix view_;
};

TEST(Beyond32Bits, MaskedGroupedAndPacked) {
  SKIP_IF_SCALED_DOWN();
  Random random(1);
  const Values a = random_values(random, DType::bf16, 18, 18);
  const Values b = random_values(random, DType::bf16, 18, 18);
  const FarRows far_a(a, DType::bf16);
  const FarRows far_b(b, DType::bf16);
  const ConstBatch twice_b(far_b.view(), {{2, 0}});
  const std::array<int64_t, 2> sizes{9, 9};
  const ConstVector lengths = ConstVector::contiguous(sizes.data(), DType::i64, 2);
  for_each_isa([&] {
    const FarRows masked(Values(18, 18, kNaN), DType::f32);
    masked_bmm(stacked<const std::byte>(far_a.view(), 2), twice_b, stacked(masked.view(), 2),
               {.lengths = lengths});
    EXPECT_TRUE(masked.holds(reference_matmul(a, b)));
    const FarRows grouped(Values(18, 18, kNaN), DType::f32);
    grouped_matmul(far_a.view(), twice_b, lengths, grouped.view());
    EXPECT_TRUE(grouped.holds(reference_matmul(a, b)));
    const FarRows copy(Values(18, 18, kNaN), DType::bf16);
    from_nz(pack(ConstMatrix(far_a.view())), copy.view());
    EXPECT_TRUE(copy.holds(a));
  });
}

TEST(Beyond32Bits, Quantised) {
  SKIP_IF_SCALED_DOWN();
  Random random(2);
  const Values x = random_values(random, DType::bf16, 18, 18);
  const Values p = random_values(random, DType::bf16, 18, 18);
  const FarRows far_x(x, DType::bf16);
  const FarRows far_p(p, DType::bf16);
  for (const QuantFormat format : {QuantFormat::int4, QuantFormat::mxfp4}) {
    const Codes expected = reference_quantize(x, format);
    for_each_isa([&] {
      const FarRows codes(Values(18, 9), DType::u8);
      const FarRows scales(Values(18, 1), scale_dtype(format));
      const Quantized q{format, 18, codes.view(), scales.view()};
      quantize(far_x.view(), q);
      EXPECT_TRUE(codes.holds(expected.bytes));
      const FarRows out(Values(18, 18, kNaN), DType::f32);
      dequantize(q, out.view());
      EXPECT_TRUE(out.holds(reference_dequantize(expected)));
      quant_matmul(q, q, out.view());
      EXPECT_TRUE(out.holds(reference_quant_matmul(expected, expected)));
      const QuantOutput flat(format, 1, 18 * 18);
      flat_quant(far_x.view(), far_p.view(), far_p.view(), flat);
      EXPECT_TRUE(
          flat.holds(reference_quantize(reference_transform(x, p, p, DType::bf16), format)));
    });
  }
}

TEST(WideSums, InDotMaskedAndGrouped) {
  Values row(1, 4096, 256);
  row.paste(0, 2048, Values(1, 2048, -256));
  const Input a(Values(1, 4096, 256), DType::f16);
  const Input b(row, DType::f16);
  const ConstBatch column(b.view().transposed(), {{1, 0}});
  const int64_t one = 1;
  for_each_isa([&] {
    EXPECT_EQ(dot(a.vector(), b.vector()), 0);
    const Output masked(1, 1, DType::f16);
    masked_bmm(stacked(a.view(), 1), column, stacked(masked.view(), 1));
    EXPECT_TRUE(masked.holds(Values(1, 1, 0)));
    const Output grouped(1, 1, DType::f16);
    grouped_matmul(a, column, ConstVector::contiguous(&one, DType::i64, 1), grouped);
    EXPECT_TRUE(grouped.holds(Values(1, 1, 0)));
  });
}

}  // namespace
}  // namespace slantile::rig
