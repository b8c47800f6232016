// AMX's instructions. g++ 12's intrinsics do not declare all the memory that they touch, so it
// drops the stores that fill a configuration or a tile's source. The compiler knows nothing of the
// tiles themselves: `volatile` keeps these statements in order.
#pragma once

#include "cpu/gemm/amx/tiles.hpp"

namespace slantile::cpu {
namespace {

struct Amx {
  SLANTILE_LOCAL void configure(const TileConfig& config) {
    asm volatile("ldtilecfg (%0)" : : "r"(&config) : "memory");
  }
  SLANTILE_LOCAL void release() { asm volatile("tilerelease"); }

  template <int kTile>
  SLANTILE_LOCAL void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  SLANTILE_LOCAL void load(const std::byte* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  /// This load hints that L1 need not keep the data.
  template <int kTile>
  SLANTILE_LOCAL void load_once(const std::byte* from, int64_t stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  template <int kTile>
  SLANTILE_LOCAL void store(std::byte* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kAcc, int kA, int kB>
  SLANTILE_LOCAL void multiply(Bf16 /*format*/) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kAcc), "i"(kA), "i"(kB));
  }
  template <int kAcc, int kA, int kB>
  SLANTILE_LOCAL void multiply(SignedBytes /*format*/) {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kAcc), "i"(kA), "i"(kB));
  }
};

}  // namespace
}  // namespace slantile::cpu
