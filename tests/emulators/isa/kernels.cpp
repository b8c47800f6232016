// The library's kernel bodies over traits that stand for those in src/cpu/simd/x86/: of the same
// shape, but made of the emulator's instructions and plain loops.
#include "cpu/gemm/amx/bf16.hpp"
#include "cpu/gemm/amx/int.hpp"
#include "cpu/gemm/bf16/ukernel.hpp"
#include "cpu/simd/int_table.hpp"
#include "cpu/simd/x86/avx2_int.hpp"
#include "instructions.hpp"

// Calls keep the unrolled bodies small, and so quick to compile.
#define CALLED [[gnu::noinline]] static

namespace slantile::cpu {
namespace {

struct AvxVnni : Avx2Int {
  static constexpr bool kAcc16 = false;

  CALLED Ints dot(Ints acc, Ints u, Ints s) {
    isa_emulator::vpdpbusd(&acc, &u, &s, kLanes);
    return acc;
  }
  static Ints total(Ints acc) { return acc; }
};

struct Avx512Vnni {
  using Vec = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Shorts = int16_t __attribute__((vector_size(64)));
  using Halved = uint8_t __attribute__((vector_size(32)));
  using Bytes = int8_t __attribute__((vector_size(64)));
  static constexpr int kLanes = 16;
  static constexpr int kMr = 12;
  static constexpr int kNrVectors = 2;
  static constexpr int kGemvRows = 8;
  static constexpr int kFoursRows = 8;
  static constexpr int64_t kRunBytes = 32;
  static constexpr bool kPrefetchPanel = true;
  static constexpr int kIntGemvRows = 4;
  static constexpr int kIntGemvAcc = 8;
  static constexpr int kStridedAcc = 24;
  static constexpr int kStridedVectors = 4;
  static constexpr bool kAcc16 = false;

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

  CALLED Ints dot(Ints acc, Ints u, Ints s) {
    isa_emulator::vpdpbusd(&acc, &u, &s, kLanes);
    return acc;
  }
  static Ints total(Ints acc) { return acc; }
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

struct Pairs : Avx512Vnni {
  using Halves = uint16_t __attribute__((vector_size(64)));

  CALLED Vec accumulate(Vec sum, Vec x, Vec y) {
    isa_emulator::vdpbf16ps(&sum, &x, &y);
    return sum;
  }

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
      halves[i] = isa_emulator::to_bf16((i % 2 == 0 ? even : odd)[i / 2]);
    return cast<Vec>(halves);
  }
  template <class Lines, class Take>
  static void transpose_swapping(const std::byte* from, Lines lines, const Take& take) {
    transpose(F32{}, from, lines, [&](int64_t i, Vec v) {
      take(i, cast<Vec>(cast<Ints>(v) << 16 | (cast<Ints>(v) >> 16 & 0xffff)));
    });
  }
  CALLED Vec load_first(const std::byte* from, int64_t count) {
    Vec v{};
    __builtin_memcpy(&v, from, count * Bf16::kSize);
    return v;
  }
};

struct Amx {
  static void configure(const TileConfig& config) { isa_emulator::ldtilecfg(&config); }
  static void release() { isa_emulator::tilerelease(); }
  template <int kTile>
  static void zero() {
    isa_emulator::tilezero(kTile);
  }
  template <int kTile>
  static void load(const std::byte* from, int64_t stride) {
    isa_emulator::tileloadd(kTile, from, stride);
  }
  template <int kTile>
  static void load_once(const std::byte* from, int64_t stride) {
    load<kTile>(from, stride);
  }
  template <int kTile>
  static void store(std::byte* to, int64_t stride) {
    isa_emulator::tilestored(kTile, to, stride);
  }
  template <int kAcc, int kA, int kB>
  static void multiply(Bf16 /*format*/) {
    isa_emulator::tdpbf16ps(kAcc, kA, kB);
  }
  template <int kAcc, int kA, int kB>
  static void multiply(SignedBytes /*format*/) {
    isa_emulator::tdpbssd(kAcc, kA, kB);
  }
};

}  // namespace

// These replace the library's tables of the same names.
extern constinit const QuantKernels kAvxVnniQuantKernels = int_kernels_over<AvxVnni>();
extern constinit const QuantKernels kAmxQuantKernels = amx_int_kernels_over<Avx512Vnni, Amx>();
extern constinit const GemmKernels kAvx512Bf16Kernels = bf16_kernels_over<Pairs>();
extern constinit const GemmKernels kAmxBf16Kernels = amx_bf16_kernels_over<Pairs, Amx>();

}  // namespace slantile::cpu
