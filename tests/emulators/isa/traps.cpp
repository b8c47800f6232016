// Uses of the real AMX statements whose memory accesses a compiler removes unless it is told of
// them. Never run: check_code.py reads the machine code.
#include "cpu/simd/x86/amx.hpp"

using slantile::cpu::Amx;

extern "C" {

void store_before_ldtilecfg(uint8_t value) {
  slantile::cpu::TileConfig config{};
  config.rows[7] = value;
  Amx::configure(config);
}

void store_before_tileloadd(std::byte value) {
  std::byte rows[1024];
  rows[999] = value;
  Amx::load<0>(rows, 64);
}

void store_before_tileloaddt1(std::byte value) {
  std::byte rows[1024];
  rows[999] = value;
  Amx::load_once<0>(rows, 64);
}

std::byte load_after_tilestored(std::byte value) {
  std::byte rows[1024];
  rows[999] = value;
  Amx::store<0>(rows, 64);
  return rows[999];
}
}
