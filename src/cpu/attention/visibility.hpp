#pragma once

#include <cstdint>

#include "cpu/attention/attention.hpp"
#include "runtime/arena.hpp"

namespace slantile::cpu {

/// Which keys each position of a tile sees.
///
/// The keys that any position sees are numbered in order, so padding gets no number and costs no
/// arithmetic. Each position has a range of those numbers. Only an irregular mask leaves holes in
/// a range.
class Visibility {
 public:
  Visibility(const AttentionProblem& problem, int64_t most_positions, Carver& memory);

  /// Reads the tile's part of the mask.
  void describe(const AttentionTile& tile);

  /// Positions count from the tile's first.
  [[nodiscard]] Range range(int64_t position) const { return ranges_[position]; }
  [[nodiscard]] bool has_holes() const { return has_holes_; }
  /// Only if there are holes.
  [[nodiscard]] bool sees(int64_t position, int64_t number) const {
    return flags_[position * span_.size() + key(number) - span_.begin] != 0;
  }

  /// The numbers that span the next kKeyBlock keys that a position sees, from `number` on.
  [[nodiscard]] Range block_from(int64_t position, int64_t number) const;

  /// The index in the sequence of the key with this number.
  [[nodiscard]] int64_t key(int64_t number) const {
    return is_listed_ ? list_[number] : first_key_ + number;
  }

  /// The rows of `all` that have these numbers. Unless they are consecutive there, they are copied
  /// to `staging`.
  [[nodiscard]] ConstMatrix rows_of(const ConstMatrix& all, Range numbers,
                                    std::byte* staging) const;

 private:
  [[nodiscard]] Range unmasked_range(const AttentionTile& tile, int64_t position) const;
  void read_rows(const AttentionTile& tile);
  void number_keys();
  [[nodiscard]] int64_t number_of(int64_t key) const;

  const AttentionProblem& problem_;
  Range* ranges_;
  int64_t* counts_;  ///< of the keys that each position sees
  uint8_t* flags_;   ///< [position][key of the span]
  uint8_t* seen_;    ///< for each key of the span, whether any position sees it
  int32_t* list_;
  Range span_;  ///< the keys that the positions would see without a mask
  int64_t first_key_ = 0;
  int64_t count_ = 0;
  bool is_listed_ = false;
  bool has_holes_ = false;
};

/// Copies one row of `from` to contiguous memory.
void copy_row(const ConstMatrix& from, int64_t row, std::byte* to);

}  // namespace slantile::cpu
