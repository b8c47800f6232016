#include "slantile/ceiling.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>

#include "base/buffer.hpp"
#include "base/fail.hpp"
#include "base/math.hpp"
#include "cpu/context.hpp"

namespace slantile {
namespace {

using Clock = std::chrono::steady_clock;

// About 5/8 of a page past a multiple of the page size, so that the streams meet in no cache set
// and cross pages at different times.
constexpr int64_t kStreamBytes = (int64_t{1} << 19) + 41 * kCacheLine;
constexpr int64_t kPieceBytes = cpu::kReadStreams * kStreamBytes;
constexpr int64_t kPieceValues = kPieceBytes / sizeof(float);

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Operations a second, on all threads. `count()` does some multiply-adds and says how many.
double measure_rate(double seconds, FunctionRef<double()> count) {
  if (!(seconds > 0 && seconds <= 60)) {
    fail_value("seconds is ", seconds, "; expected more than 0 and at most 60");
  }
  const cpu::Context context = cpu::default_context();
  const int64_t threads = context.threads;
  // A sleeping worker takes a while to wake, which is not what is measured here.
  context.parallel_for(threads, threads, [](int64_t /*worker*/, int64_t /*index*/) {});

  std::atomic<int64_t> fmas{0};
  const Clock::time_point start = Clock::now();
  context.parallel_for(threads, threads, [&](int64_t /*worker*/, int64_t /*index*/) {
    double own = count();
    while (seconds_since(start) < seconds) own += count();
    fmas += static_cast<int64_t>(own);
  });
  return 2 * static_cast<double>(fmas) / seconds_since(start);
}

}  // namespace

double measure_fma_rate(double seconds) {
  const auto count_fmas = cpu::active_isa().kernels->gemm.count_fmas;
  return measure_rate(seconds, [&] { return count_fmas(1 << 15, 1); });
}

double measure_bf16_rate(double seconds) {
  const cpu::GemmKernels* bf16 = cpu::active_isa().bf16;
  if (bf16 == nullptr) return measure_fma_rate(seconds);
  const auto two_ones = std::bit_cast<float>(0x3f803f80);
  const int64_t rounds = (1 << 15) / (bf16->k_step / 2);
  return measure_rate(seconds, [&] { return bf16->count_fmas(rounds, two_ones); });
}

double measure_int8_rate(double seconds) {
  const auto count_products = cpu::active_isa().quant->count_products;
  return measure_rate(seconds, [&] { return count_products(1 << 13, 1); });
}

ReadProbe::ReadProbe(int64_t bytes) {
  if (bytes < kMiB || bytes > kMiB * kMiB) {
    fail_value("bytes is ", bytes, "; expected 1 MiB to 1 TiB");
  }
  bytes_ = round_up(bytes, kPieceBytes);
  memory_ = allocate(bytes_);
  auto* values = static_cast<float*>(memory_.get());
  const cpu::Context context = cpu::default_context();
  // The workers write the values, so that the pages are spread over their memory nodes.
  context.parallel_for(bytes_ / kPieceBytes, context.threads,
                       [&](int64_t /*worker*/, int64_t piece) {
                         std::fill_n(values + piece * kPieceValues, kPieceValues, 1.0F);
                       });
}

double ReadProbe::measure() const {
  const cpu::Context context = cpu::default_context();
  const auto sum_streams = context.isa.kernels->sum_streams;
  const auto* values = static_cast<const float*>(memory_.get());
  std::atomic<int64_t> ones{0};
  const Clock::time_point start = Clock::now();
  context.parallel_for(
      bytes_ / kPieceBytes, context.threads, [&](int64_t /*worker*/, int64_t piece) {
        ones += static_cast<int64_t>(
            sum_streams(values + piece * kPieceValues, kPieceValues / cpu::kReadStreams));
      });
  return static_cast<double>(ones) * sizeof(float) / seconds_since(start);
}

}  // namespace slantile
