// Which lane holds which element, as the emulator assumes it.
#pragma once

namespace slantile::emulator {

struct Place {
  int row;
  int col;
};

// `mma` with `per_word` values in a word: 2 for m16n8k16, 4 for m16n8k32. `value` counts a lane's
// values, word after word.

constexpr Place place_in_a(int per_word, int lane, int value) {
  const int word = value / per_word;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * per_word + value % per_word};
}

constexpr Place place_in_b(int per_word, int lane, int value) {
  return {(lane % 4 + value / per_word * 4) * per_word + value % per_word, lane / 4};
}

constexpr Place place_in_accumulators(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

/// For ldmatrix.x4: the lane whose row it comes from, and the 16-bit value in that row.
constexpr Place source_of_loaded(bool transposed, int lane, int value) {
  const int first_lane = value / 2 * 8;
  const int in_pair = lane % 4 * 2 + value % 2;
  return transposed ? Place{first_lane + in_pair, lane / 4} : Place{first_lane + lane / 4, in_pair};
}

}  // namespace slantile::emulator
