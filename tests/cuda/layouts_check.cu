// The emulator's lane layouts against CuTe's, at compile time.
#include <cute/tensor.hpp>
// These must follow.
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

#include "emulators/cuda/layouts.hpp"

namespace slantile::emulator {
namespace {

/// CuTe maps (lane, value) to a column-major index in [M, K], [N, K] and [M, N].
template <class Instruction>
constexpr bool mma_agrees(int per_word) {
  using Traits = cute::MMA_Traits<Instruction>;
  if (cute::size(typename Traits::ALayout{}) != 32 * 4 * per_word) return false;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 4 * per_word; ++value) {
      const Place a = place_in_a(per_word, lane, value);
      const Place b = place_in_b(per_word, lane, value % (2 * per_word));
      const Place sum = place_in_accumulators(lane, value % 4);
      if (typename Traits::ALayout{}(lane, value) != a.row + 16 * a.col ||
          typename Traits::BLayout{}(lane, value % (2 * per_word)) != b.col + 8 * b.row ||
          typename Traits::CLayout{}(lane, value % 4) != sum.row + 16 * sum.col) {
        return false;
      }
    }
  }
  return true;
}

/// CuTe maps (lane, bit) of the source and of the destination to the same numbering of bits.
template <class Instruction>
constexpr bool load_agrees(bool transposed) {
  using Traits = cute::Copy_Traits<Instruction>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Place from = source_of_loaded(transposed, lane, value);
      if (typename Traits::DstLayout{}(lane, 16 * value) !=
          typename Traits::SrcLayout{}(from.row, 16 * from.col)) {
        return false;
      }
    }
  }
  return true;
}

static_assert(mma_agrees<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2));
static_assert(mma_agrees<cute::SM80_16x8x16_F32F16F16F32_TN>(2));
static_assert(mma_agrees<cute::SM80_16x8x32_S32S8S8S32_TN>(4));
static_assert(load_agrees<cute::SM75_U32x4_LDSM_N>(false));
static_assert(load_agrees<cute::SM75_U16x8_LDSM_T>(true));
static_assert(!load_agrees<cute::SM75_U16x8_LDSM_T>(false), "the comparison can fail");

}  // namespace
}  // namespace slantile::emulator
