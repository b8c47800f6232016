// The emulator must catch each fault that it claims to, and pass the same kernel once that is
// mended.
#include "cuda/runtime/threads.hpp"
#include "emulators/cuda/runtime.hpp"
#include "rig/rig.hpp"

namespace slantile::cuda {
namespace {

struct Probe {
  static constexpr int kMostThreads = 64;
  static constexpr int kResidentBlocks = 1;

  void (*body)(bool mended);
  bool mended;

  void run() const { body(mended); }
};

void run(const Probe& probe, const Grid& grid = {1, 64, 4096}, int device = 0) {
  Device::use({nullptr, device}, [&](Device& on) { launch(on, grid, probe); });
}

testing::AssertionResult catches(std::string_view words, void (*body)(bool mended)) {
  run({body, true});
  return rig::refuses(Error::Kind::device, {words}, [&] { run({body, false}); });
}

Shared slot(int distance = 0) { return 16 * (thread_index() ^ distance); }

const std::array<Chunk, 2> source{};

TEST(Emulator, CatchesMissingBarriers) {
  EXPECT_TRUE(catches("emulator", [](bool mended) {
    store_shared(slot(), 1);
    mended ? sync_block() : sync_warp();
    load_shared<int>(slot(32));
  }));
  EXPECT_TRUE(catches("read after", [](bool mended) {
    store_shared(slot(), 1);
    mended ? sync_warp() : void(ballot(true));
    load_shared<int>(slot(1));
  }));
  EXPECT_TRUE(catches("race", [](bool mended) {
    store_shared(slot(), 1);
    sync_block();
    load_shared<int>(slot(32));
    if (mended) sync_block();
    store_shared(slot(), 2);
  }));
  EXPECT_TRUE(catches("write after another thread's write",
                      [](bool mended) { store_shared(mended ? slot() : 0, 1); }));
  EXPECT_TRUE(catches("nothing wrote", [](bool mended) {
    if (mended) store_shared(slot(), 1);
    load_shared<int>(slot());
  }));
}

TEST(Emulator, CatchesMissingWaits) {
  EXPECT_TRUE(catches("not been waited for", [](bool mended) {
    copy_async<16>(slot(), source.data());
    commit_copies();
    mended ? wait_copies<0>() : wait_copies<1>();
    sync_block();
    load_shared<int>(slot());
  }));
  EXPECT_TRUE(catches("in flight", [](bool mended) {
    copy_async<16>(slot(), source.data());
    if (mended) commit_copies();
    wait_copies<0>();
  }));
  EXPECT_TRUE(catches("emulator", [](bool mended) {
    copy_async<16>(slot(), source.data());
    commit_copies();
    if (!mended) sync_block();
    wait_copies<0>();
    if (mended) sync_block();
    load_shared<int>(slot(32));
  }));
}

TEST(Emulator, CatchesBadAddresses) {
  EXPECT_TRUE(catches("misaligned load",
                      [](bool mended) { load_global<Chunk>(source[0].at + (mended ? 0 : 2)); }));
  EXPECT_TRUE(catches("misaligned source", [](bool mended) {
    copy_async<16>(slot(), source[0].at + (mended ? 0 : 2));
    commit_copies();
    wait_copies<0>();
  }));
  EXPECT_TRUE(catches("misaligned access",
                      [](bool mended) { store_shared(2 * slot() + (mended ? 0 : 8), Chunk{}); }));
  EXPECT_TRUE(
      catches("outside", [](bool mended) { store_shared(slot() + (mended ? 3072 : 3088), 1); }));
  EXPECT_TRUE(catches("bank conflict", [](bool mended) {
    const Shared row = (mended ? 3 : 2) * slot();
    store_shared(row, Chunk{});
    sync_warp();
    load_matrices<false>(row);
  }));
}

TEST(Emulator, CatchesDivergence) {
  EXPECT_TRUE(catches("parted ways", [](bool mended) {
    if (mended || lane_index() < 31) shuffle(1, 0);
  }));
  EXPECT_TRUE(catches("wait at a barrier", [](bool mended) {
    if (mended || warp_index() == 0) sync_block();
  }));
}

TEST(Emulator, KeepsTheLimitsOfALaunch) {
  const Probe idle{[](bool /*mended*/) {}, true};
  EXPECT_TRUE(rig::refuses(Error::Kind::device, {"launch bounds"}, [&] { run(idle, {1, 96}); }));
  run(idle, {1, 32, 100 * 1024}, 1);
  EXPECT_TRUE(rig::refuses(Error::Kind::device, {"shared memory"}, [&] {
    run(idle, {1, 32, 100 * 1024}, 2);
  }));
}

TEST(Emulator, ReceivesTheCallsOfTheCpusTests) {
  const rig::Input one(rig::Values(1, 1, 1), DType::bf16);
  const int64_t before = emulator::counts().launches;
  slantile::matmul(one, one, rig::Output(1, 1));
  slantile::dot(one.vector(), one.vector());
  EXPECT_EQ(emulator::counts().launches, before + 2);
}

}  // namespace
}  // namespace slantile::cuda
