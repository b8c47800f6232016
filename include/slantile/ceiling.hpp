// The machine's limits, measured on the active instruction set and on all of the library's threads.
// A sample is short, so that a benchmark can take one beside each of its own.
#pragma once

#include <cstdint>
#include <memory>

#pragma GCC visibility push(default)
namespace slantile {

/// FLOP/s of f32 FMAs that touch only registers, over about `seconds` (at most 60).
double measure_fma_rate(double seconds);

/// The same for products of bf16 values: native ones if the instruction set has them, else FMAs.
double measure_bf16_rate(double seconds);

/// The same for 8-bit integers, with the instructions that `quant_matmul` uses for many rows.
double measure_int8_rate(double seconds);

/// Owns a buffer that should be far larger than the caches.
class ReadProbe {
 public:
  /// From 1 MiB to 1 TiB.
  explicit ReadProbe(int64_t bytes = int64_t{1} << 30);

  /// Bytes a second over one pass, with several streams for each thread.
  [[nodiscard]] double measure() const;

 private:
  int64_t bytes_;
  std::shared_ptr<void> memory_;
};

}  // namespace slantile
#pragma GCC visibility pop
