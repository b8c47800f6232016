// The known answers must catch faults that are planted in the emulator.
#include "emulators/cuda/machine.hpp"
#include "emulators/cuda/runtime.hpp"
#include "rig/quant.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

using emulator::Fault;
using Names = std::vector<std::string>;

class CudaSelfTest : public testing::Test {
 protected:
  ~CudaSelfTest() override { emulator::planted = Fault::none; }

  /// Each test has a device that nothing has used.
  static int next_device() {
    static int last = emulator::kDevices;
    return last++;
  }

  [[nodiscard]] Names failed() const {
    Names names;
    for (const cuda::Verdict& verdict : cuda::self_test(stream)) {
      if (verdict.fault) names.push_back(verdict.kernels);
    }
    return names;
  }

  const cuda::Stream stream{nullptr, next_device()};
  const Input ones{Values(8, 8, 1), DType::bf16};
  const Output out{8, 8};
};

TEST_F(CudaSelfTest, RunsOnceAndStaysOutOfACapture) {
  emulator::Graph graph;
  emulator::counts() = {};
  for (int call = 0; call < 2; ++call) cuda::matmul(graph.stream(stream.device), ones, ones, out);
  EXPECT_EQ(emulator::counts().asides, 1);
  EXPECT_EQ(graph.launches.size(), 2);
  graph.replay();
  EXPECT_TRUE(out.holds(Values(8, 8, 8)));
}

TEST_F(CudaSelfTest, AWrongAnswerStopsTheCallBeforeItWrites) {
  emulator::planted = Fault::mma_drops_a_product;
  EXPECT_TRUE(refuses(Error::Kind::device, {"matmul kernels failed", "emulated", "wrong at [15,"},
                      [&] { cuda::matmul(stream, ones, ones, out); }));
  EXPECT_TRUE(out.holds(Values(8, 8, kNaN)));
  EXPECT_EQ(failed(), (Names{"matmul", "quantize", "quant_matmul"}));
  float sum = 0;
  const ConstVector row = ConstVector::contiguous(ones.view().data, DType::bf16, 8);
  cuda::dot(stream, row, row, &sum);
  EXPECT_EQ(sum, 8);
}

TEST_F(CudaSelfTest, CatchesABrokenShuffle) {
  emulator::planted = Fault::shuffle_stays_in_lane;
  float sum = 0;
  const Input row(Values(1, 8, 1), DType::bf16);
  EXPECT_TRUE(refuses(Error::Kind::device, {"dot kernels failed"},
                      [&] { cuda::dot(stream, row.vector(), row.vector(), &sum); }));
  EXPECT_TRUE(refuses(Error::Kind::device, {"quantize kernels failed"},
                      [&] { cuda::quantize(stream, row, QuantOutput(QuantFormat::int4, 1, 8)); }));
}

TEST_F(CudaSelfTest, CatchesFlushedDenormalsInMxfp4) {
  emulator::planted = Fault::bf16_denormals_flush;
  const QuantInput x(uniform_codes(QuantFormat::mxfp4, 8, 32, 0x11));
  EXPECT_TRUE(refuses(Error::Kind::device, {"quant_matmul kernels failed", "mxfp4"},
                      [&] { cuda::quant_matmul(stream, x, x.view(), out); }));
}

TEST_F(CudaSelfTest, AWrongHopperKernelYieldsToTheGeneralOne) {
  emulator::planted = Fault::idle_hopper;
  const Problem large{.m = 4096, .k = 4096, .n = 4096};
  for (const Plan& plan : cuda::candidates(stream, large)) EXPECT_EQ(plan.kernel, Kernel::tiled);
  EXPECT_EQ(cuda::plan(stream, large).kernel, Kernel::tiled);
  EXPECT_TRUE(refuses(Error::Kind::device, {"hopper kernels failed"}, [&] {
    cuda::matmul(stream, ones, ones, out, {.plan = Plan{Kernel::hopper, 256, 256}});
  }));
  cuda::matmul(stream, ones, ones, out);
  EXPECT_TRUE(out.holds(Values(8, 8, 8)));
  const Input twos(Values(8, 8, 2), DType::bf16);
  cuda::matmul(stream, twos.view().transposed(), ones, out,
               {.plan = Plan{Kernel::hopper, 256, 256}});
  EXPECT_TRUE(out.holds(Values(8, 8, 16))) << "a plan gives way for operands that do not suit it";
  const QuantInput x(uniform_codes(QuantFormat::int4, 8, 32, 0x11));
  cuda::quant_matmul(stream, x, x.view(), out);
  EXPECT_TRUE(out.holds(Values(8, 8, 32)));
  EXPECT_EQ(failed(), Names{"hopper"});
}

}  // namespace
}  // namespace slantile::rig
