// The rigs must be able to fail.
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

TEST(Rig, EncodesKnownNumbers) {
  struct Known {
    DType dtype;
    uint16_t code;
    float value;
  };
  for (const Known& known : {Known{DType::f16, 0x3c00, 1},
                             {DType::f16, 0xc100, -2.5},
                             {DType::f16, 0x7bff, 65504},
                             {DType::f16, 0x0001, 0x1p-24},
                             {DType::f16, 0x0400, 0x1p-14},
                             {DType::f16, 0x8000, -0.0F},
                             {DType::f16, 0xfc00, -kInf},
                             {DType::bf16, 0x4049, 3.140625}}) {
    uint16_t code = 0;
    store(known.dtype, known.value, &code);
    EXPECT_EQ(code, known.code);
    EXPECT_TRUE(same_bits(load(known.dtype, &known.code), known.value));
  }
}

TEST(Rig, RoundsToNearestEven) {
  EXPECT_EQ(round_to(DType::f16, 2049), 2048);
  EXPECT_EQ(round_to(DType::f16, 2051), 2052);
  EXPECT_EQ(round_to(DType::f16, 65519), 65504);
  EXPECT_EQ(round_to(DType::f16, 65520), kInf);
  EXPECT_EQ(round_to(DType::f16, 0x1p-25), 0);
  EXPECT_EQ(round_to(DType::f16, 0x1.8p-24), 0x1p-23);
  EXPECT_EQ(round_to(DType::bf16, 257), 256);
  EXPECT_EQ(round_to(DType::bf16, -259), -260);
}

TEST(Rig, NoticesWrongBitsAndStrayWrites) {
  const Values zeros(3, 5);
  const Output out(zeros, DType::f16, Storage::padded_row);
  EXPECT_TRUE(out.holds(zeros));
  EXPECT_FALSE(out.holds(Values(3, 5, -0.0F)));
  EXPECT_FALSE(close_to_float64(Values(1, 1, 1.00001F), Values(1, 1, 1), Values(1, 1, 1)));
  EXPECT_FALSE(close_to_float64(Values(1, 1, kInf), Values(1, 1, 1), Values(1, 1, 1)));
  *out.view().at(0, 5) = std::byte{0};
  EXPECT_FALSE(out.holds(zeros));

  const GuardedMemory memory(10, Flush::front, kCanary);
  EXPECT_TRUE(memory.slack_intact());
  memory.data()[10] = std::byte{0};
  EXPECT_FALSE(memory.slack_intact());
}

TEST(RigProcess, GuardPagesFault) {
  const auto survives_reading = [](Flush flush, int64_t offset) {
    return Child::forked([=] {
             close(STDERR_FILENO);  // a sanitizer would report the fault at length
             const GuardedMemory memory(10, flush, kCanary);
             static_cast<void>(*reinterpret_cast<volatile char*>(memory.data() + offset));
           })
        .passes();
  };
  EXPECT_TRUE(survives_reading(Flush::back, 9));
  EXPECT_FALSE(survives_reading(Flush::back, 10));
  EXPECT_FALSE(survives_reading(Flush::front, -1));
}

TEST(RigProcess, FailureInAChildReachesTheParent) {
  EXPECT_TRUE(Child::fresh({"RIG_NOTE=1"}, [] { EXPECT_STREQ(getenv("RIG_NOTE"), "1"); }).passes());
  EXPECT_FALSE(Child::fresh({}, [] {
                 close(STDOUT_FILENO);
                 ADD_FAILURE();
               }).passes());
}

}  // namespace
}  // namespace slantile::rig
