// The library's kernel bodies over traits that stand for those in src/cpu/simd/x86/: of the same
// shape, but made of the model's instructions and plain loops.
#include "cpu/gemm/amx/bf16.hpp"
#include "cpu/gemm/amx/int.hpp"
#include "cpu/gemm/bf16/gemv.hpp"
#include "cpu/simd/int_table.hpp"
#include "cpu/simd/x86/avx2_int.hpp"
#include "instructions.hpp"

// Calls keep the unrolled bodies small, and so quick to compile.
#define CALLED [[gnu::noinline]] static

namespace slantile::cpu {
namespace {

struct AvxVnniCodes : Avx2Codes {
  static constexpr bool kNarrowSums = false;

  CALLED Ints dot(Ints sums, Ints u, Ints s) {
    model::vpdpbusd(&sums, &u, &s, kLanes);
    return sums;
  }
  static Ints total(Ints sums) { return sums; }
};

struct VnniCodes {
  using Vec = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Shorts = int16_t __attribute__((vector_size(64)));
  using Halved = uint8_t __attribute__((vector_size(32)));
  using Bytes = int8_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;
  static constexpr int kTileRows = 12;
  static constexpr int kTileVectors = 2;
  static constexpr int kStreamRows = 8;
  static constexpr int kFoursRows = 8;
  static constexpr int64_t kRunBytes = 32;
  static constexpr bool kPrefetchPanel = true;
  static constexpr int kCodeStreamRows = 4;
  static constexpr int kCodeStreamSums = 8;
  static constexpr int kFactorSums = 24;
  static constexpr int kFactorVectors = 4;
  static constexpr bool kNarrowSums = false;

  static Vec zero() { return Vec{}; }
  CALLED Vec broadcast(float value) { return cast<Vec>(Ints{} + cast<int32_t>(value)); }
  CALLED Vec add(Vec x, Vec y) { return x + y; }
  CALLED Vec fma(Vec x, Vec y, Vec z) {
    for (int lane = 0; lane < kLanes; ++lane) z[lane] = __builtin_fmaf(x[lane], y[lane], z[lane]);
    return z;
  }

  CALLED Vec broadcast_four(const float* from) {
    return load(F32{}, reinterpret_cast<const std::byte*>(from), Fours<F32::kSize>{0});
  }

  template <class Format, class Lines = int64_t>
  CALLED Vec load(Format format, const std::byte* from, Lines lines = Format::kSize) {
    Vec v{};
    for (int lane = 0; lane < kLanes; ++lane)
      v[lane] = read(format, from + line_offset(lines, lane));
    return v;
  }
  template <class Format>
  CALLED void store(Format format, std::byte* to, Vec v) {
    for (int lane = 0; lane < kLanes; ++lane) write(format, to + lane * Format::kSize, v[lane]);
  }
  CALLED Vec load(const float* from) {
    return load_unaligned<Vec>(reinterpret_cast<const std::byte*>(from));
  }
  CALLED void store(float* to, Vec v) { store_lanes(to, v); }
  CALLED void store_first(float* to, Vec v, int64_t count) {
    __builtin_memcpy(to, &v, count * sizeof(float));
  }

  template <class Lines, class Take>
  static void transpose(F32 format, const std::byte* from, Lines lines, const Take& take) {
    SLANTILE_NO_UNROLL
    for (int64_t i = 0; i < kRunBytes / F32::kSize; ++i)
      take(i, load(format, from + i * F32::kSize, lines));
  }

  CALLED Ints dot(Ints sums, Ints u, Ints s) {
    model::vpdpbusd(&sums, &u, &s, kLanes);
    return sums;
  }
  static Ints total(Ints sums) { return sums; }
  CALLED Ints lookup(const int8_t* table, Ints indices) {
    auto bytes = cast<Bytes>(indices);
    for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = table[bytes[i]];
    return cast<Ints>(bytes);
  }
  CALLED Ints load_bytes(const std::byte* from) {
    Ints lanes{};
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = static_cast<int32_t>(from[lane]);
    return lanes;
  }
};

struct Pairs : VnniCodes {
  using Halves = uint16_t __attribute__((vector_size(64)));

  CALLED Vec accumulate(Vec sum, Vec x, Vec y) {
    model::vdpbf16ps(&sum, &x, &y);
    return sum;
  }
  static Vec fma(Vec x, Vec y, Vec z) { return accumulate(z, x, y); }

  CALLED Vec pair(const std::byte* even, const std::byte* odd) {
    Halves halves{};
    for (int i = 0; i < 2 * kLanes; ++i) {
      halves[i] = load_unaligned<uint16_t>((i % 2 == 0 ? even : odd) + i / 2 * Bf16::kSize);
    }
    return cast<Vec>(halves);
  }
  CALLED Vec round_pair(Vec even, Vec odd) {
    Halves halves{};
    for (int i = 0; i < 2 * kLanes; ++i)
      halves[i] = model::to_bf16((i % 2 == 0 ? even : odd)[i / 2]);
    return cast<Vec>(halves);
  }
  CALLED Vec load_first(const std::byte* from, int64_t count) {
    Vec v{};
    __builtin_memcpy(&v, from, count * Bf16::kSize);
    return v;
  }
};

struct Amx {
  static void configure(const TileConfig& config) { model::ldtilecfg(&config); }
  static void release() { model::tilerelease(); }
  template <int kTile>
  static void zero() {
    model::tilezero(kTile);
  }
  template <int kTile>
  static void load(const std::byte* from, int64_t stride) {
    model::tileloadd(kTile, from, stride);
  }
  template <int kTile>
  static void load_once(const std::byte* from, int64_t stride) {
    load<kTile>(from, stride);
  }
  template <int kTile>
  static void store(std::byte* to, int64_t stride) {
    model::tilestored(kTile, to, stride);
  }
  template <int kSums, int kA, int kB>
  static void multiply(Bf16 /*format*/) {
    model::tdpbf16ps(kSums, kA, kB);
  }
  template <int kSums, int kA, int kB>
  static void multiply(SignedBytes /*format*/) {
    model::tdpbssd(kSums, kA, kB);
  }
};

}  // namespace

// These replace the library's tables of the same names.
extern constinit const QuantKernels kAvxVnniQuantKernels = code_products_over<AvxVnniCodes>();
extern constinit const QuantKernels kAmxQuantKernels = tile_code_kernels_over<VnniCodes, Amx>();
extern constinit const PairKernels kAvx512PairKernels = pair_kernels_over<Pairs>();
extern constinit const PairKernels kAmxPairKernels = tile_pair_kernels_over<Pairs, Amx>();

}  // namespace slantile::cpu
