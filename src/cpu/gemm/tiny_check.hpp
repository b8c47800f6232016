// What lets AVX512-BF16 give the bits of f32 FMAs. Its instruction is two FMAs that take the high
// half of a word first, and that flush denormals. So words are swapped as they are read, and are
// checked for the values that could lead to a denormal (see HasTiny).
//
// A trait with kSwapsPairs provides:
//   swap_halves(words)
//   note_tiny(seen, words), is_tiny(seen)   gather what the check needs, from zero, and answer it
#pragma once

#include "cpu/simd/vector.hpp"

namespace slantile::cpu {

template <class V>
concept SwapsPairs = V::kSwapsPairs;

/// With any other trait, this does nothing.
template <class V>
class TinyCheck {
 public:
  /// For words that are already in the instruction's order.
  [[gnu::always_inline]] typename V::Vec checked(typename V::Vec words) {
    if constexpr (SwapsPairs<V>) seen_ = V::note_tiny(seen_, words);
    return words;
  }

  /// For words as they lie in memory.
  [[gnu::always_inline]] typename V::Vec swapped(typename V::Vec words) {
    if constexpr (SwapsPairs<V>) return V::swap_halves(checked(words));
    return words;
  }

  [[nodiscard, gnu::always_inline]] HasTiny found() const {
    if constexpr (SwapsPairs<V>) return V::is_tiny(seen_);
    return false;
  }

 private:
  typename V::Vec seen_{};
};

}  // namespace slantile::cpu
