// `wgmma`: a warp group starts acc [64, N] (+)= a [64, K] @ b [K, N] and goes on, where K values
// take 32 bytes. Each warp holds 16 rows of `acc`, and of an `a` in registers, in the layouts of
// `mma`. A sum has the bits that `mma` gives it.
#pragma once

#include "cuda/gemm/stages.hpp"
#include "cuda/hopper/ptx.hpp"

namespace slantile::cuda {

/// A block of 64 lines, which is what lines across K come in.
inline constexpr Shared kPanelBytes = kStepDepth * kLineBytes;

/// An operand in shared memory, laid out as a stage is (stages.hpp) from a multiple of 1024 bytes.
template <bool kAcross = false>
struct StagedOperand {
  Shared start;

  /// The descriptor of the 32 bytes of K number `slice`, of the four in a step.
  [[nodiscard]] SLANTILE_DEVICE uint64_t at(int slice) const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62;
    constexpr uint64_t kStrides = uint64_t{8 * kLineBytes / 16} << 32 | kPanelBytes / 16 << 16;
    const uint32_t first = (shared_address(start) & 0x3ffffU) / 16;
    return (kSwizzled | kStrides | first) + slice * (kAcross ? 16 * kLineBytes : 32) / 16;
  }
};

/// Comes between any other use of a register and a `wgmma` that uses it.
SLANTILE_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
SLANTILE_DEVICE void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the last kPending groups.
template <int kPending>
SLANTILE_DEVICE void wait_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of these registers across a wait or a `begin_wgmmas`.
SLANTILE_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
SLANTILE_DEVICE void pin(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
SLANTILE_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
SLANTILE_DEVICE void pin(Chunk& chunk) {
  SLANTILE_UNROLLED
  for (uint32_t& word : chunk.at) pin(word);
}
template <class T, int kCount>
SLANTILE_DEVICE void pin(T (&values)[kCount]) {
  SLANTILE_UNROLLED
  for (T& each : values) pin(each);
}

/// Rounds 16 columns of accumulators into the layout of `a`, which is also `store_matrices`'s.
template <class Format>
SLANTILE_DEVICE Chunk rounded(Format format, const float (&left)[4], const float (&right)[4]) {
  return {{round_pair(format, left[0], left[1]), round_pair(format, left[2], left[3]),
           round_pair(format, right[0], right[1]), round_pair(format, right[2], right[3])}};
}

// An `asm` statement must spell out every register, so macros write one for each N.
#define SLANTILE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SLANTILE_NAMES_64                                                                    \
  SLANTILE_NAMES_16                                                                          \
  ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25" \
  ", %26, %27, %28, %29, %30, %31"
#define SLANTILE_NAMES_128                                                                     \
  SLANTILE_NAMES_64                                                                            \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49" \
  ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SLANTILE_NAMES_256                                                                     \
  SLANTILE_NAMES_128                                                                           \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81" \
  ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99" \
  ", %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define SLANTILE_ACC_8(io, j) io(acc[j][0]), io(acc[j][1]), io(acc[j][2]), io(acc[j][3])
#define SLANTILE_ACC_16(io, j) SLANTILE_ACC_8(io, j), SLANTILE_ACC_8(io, (j) + 1)
#define SLANTILE_ACC_32(io, j) SLANTILE_ACC_16(io, j), SLANTILE_ACC_16(io, (j) + 2)
#define SLANTILE_ACC_64(io, j) SLANTILE_ACC_32(io, j), SLANTILE_ACC_32(io, (j) + 4)
#define SLANTILE_ACC_128(io, j) SLANTILE_ACC_64(io, j), SLANTILE_ACC_64(io, (j) + 8)
#define SLANTILE_ACC_256(io, j) SLANTILE_ACC_128(io, j), SLANTILE_ACC_128(io, (j) + 16)

#define SLANTILE_WGMMA(n, k_and_types, io, adds, operands, ...)                            \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #adds                              \
               ", 0;"                                                                      \
               " wgmma.mma_async.sync.aligned.m64n" #n k_and_types " {" SLANTILE_NAMES_##n \
               "}, " operands "; }"                                                        \
               : SLANTILE_ACC_##n(io, 0)                                                   \
               : __VA_ARGS__)

// The arguments from p0 on are the numbers of the operands that follow the accumulators.
#define SLANTILE_FLOAT_WGMMAS(Format, types, n, p0, p1, p2, p3, p4, p5)                          \
  template <bool kAcross>                                                                        \
  SLANTILE_DEVICE void wgmma(Format, float(&acc)[(n) / 8][4], StagedOperand<> a,                 \
                             StagedOperand<kAcross> b, int slice, bool adds) {                   \
    SLANTILE_WGMMA(n, "k16.f32" types, "+f", p0, "%" #p1 ", %" #p2 ", adds, 1, 1, 0, %" #p3,     \
                   "r"(int{adds}), "l"(a.at(slice)), "l"(b.at(slice)), "n"(int{kAcross}));       \
  }                                                                                              \
  SLANTILE_DEVICE void wgmma(Format, float(&acc)[(n) / 8][4], const Chunk& a, StagedOperand<> b, \
                             int slice, bool adds) {                                             \
    SLANTILE_WGMMA(n, "k16.f32" types, "+f", p0,                                                 \
                   "{%" #p1 ", %" #p2 ", %" #p3 ", %" #p4 "}, %" #p5 ", adds, 1, 1, 0",          \
                   "r"(int{adds}), "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]),       \
                   "l"(b.at(slice)));                                                            \
  }

#define SLANTILE_WGMMAS(n, p0, p1, p2, p3, p4, p5)                                                 \
  SLANTILE_FLOAT_WGMMAS(Bf16, ".bf16.bf16", n, p0, p1, p2, p3, p4, p5)                             \
  SLANTILE_FLOAT_WGMMAS(F16, ".f16.f16", n, p0, p1, p2, p3, p4, p5)                                \
  SLANTILE_DEVICE void wgmma(int8_t, int32_t(&acc)[(n) / 8][4], const Chunk& a, StagedOperand<> b, \
                             int slice, bool adds) {                                               \
    SLANTILE_WGMMA(n, "k32.s32.s8.s8", "+r", p0,                                                   \
                   "{%" #p1 ", %" #p2 ", %" #p3 ", %" #p4 "}, %" #p5 ", adds", "r"(int{adds}),     \
                   "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.at(slice)));      \
  }

SLANTILE_WGMMAS(16, 8, 9, 10, 11, 12, 13)
SLANTILE_WGMMAS(64, 32, 33, 34, 35, 36, 37)
SLANTILE_WGMMAS(128, 64, 65, 66, 67, 68, 69)
SLANTILE_WGMMAS(256, 128, 129, 130, 131, 132, 133)

}  // namespace slantile::cuda
