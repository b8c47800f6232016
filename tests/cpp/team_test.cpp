#include "runtime/team.hpp"

#include <sys/resource.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "rig/process.hpp"
#include "rig/rig.hpp"

namespace slantile::rig {
namespace {

void expect_each_part_once(int64_t threads, int64_t rounds) {
  cpu::Team team;
  team.reserve(threads);
  Random random(1);
  std::vector<int64_t> done(threads);
  std::vector<int64_t> expected(threads);
  for (int64_t round = 0; round < rounds; ++round) {
    const int64_t workers = random.between(1, threads);
    team.run(workers, [&](int64_t worker) { ++done[worker]; });
    for (int64_t worker = 0; worker < workers; ++worker) ++expected[worker];
    ASSERT_EQ(done, expected);
    // The workers have fallen asleep by the next round.
    if (random.one_in(500)) std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
}

TEST(Team, EachPartRunsOnce) { expect_each_part_once(6, 5000); }

TEST(Team, ASleepingWorkerWakesForItsPart) {
  cpu::Team team;
  team.reserve(2);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<bool> started{false};
  // The caller's part waits for the other, so only the worker can have run that.
  team.run(2, [&](int64_t worker) {
    if (worker == 1) started = true;
    for (int wait = 0; !started && wait < 10000; ++wait)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_TRUE(started);
  });
}

TEST(TeamProcess, TheCallerDoesThePartsOfRefusedThreads) {
  SKIP_IF_SCALED_DOWN();
  EXPECT_TRUE(Child::fresh({}, [] {
                // No new thread's stack fits beside what is mapped already.
                const rlimit little{4 << 20, 4 << 20};
                ASSERT_EQ(setrlimit(RLIMIT_AS, &little), 0);
                EXPECT_THROW(std::thread([] {}).join(), std::system_error);
                expect_each_part_once(8, 100);
              }).passes());
}

}  // namespace
}  // namespace slantile::rig
