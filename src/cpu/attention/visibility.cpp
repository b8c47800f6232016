#include "cpu/attention/visibility.hpp"

#include <algorithm>
#include <cstring>

#include "format/floats.hpp"

namespace slantile::cpu {
namespace {

template <class Bits>
void read_flags_as(const std::byte* from, int64_t stride, int64_t count, uint8_t* __restrict to) {
  // A float is read as a signed integer. The mask has been checked, so only -0 is then negative.
  const auto read_all = [&](int64_t step) {
    for (int64_t i = 0; i < count; ++i) to[i] = load_unaligned<Bits>(from + i * step) > 0;
  };
  // With a constant step, the compiler vectorises the loop.
  stride == sizeof(Bits) ? read_all(sizeof(Bits)) : read_all(stride);
}

/// Writes 1 for each visible key of a row of the mask, and 0 for each other.
void read_flags(const ConstMatrix& mask, int64_t row, Range keys, uint8_t* to) {
  if (keys.empty()) return;
  const auto as = [&]<class Bits>(Bits /*type*/) {
    read_flags_as<Bits>(mask.at(row, keys.begin), mask.col_stride, keys.size(), to);
  };
  switch (mask.dtype) {
    case DType::u16:
      return as(uint16_t{});
    case DType::u32:
      return as(uint32_t{});
    case DType::u64:
      return as(uint64_t{});
    default:
      const int64_t size = size_of(mask.dtype);
      size == 1   ? as(uint8_t{})
      : size == 2 ? as(int16_t{})
      : size == 4 ? as(int32_t{})
                  : as(int64_t{});
  }
}

int64_t count_flags(const uint8_t* flags, int64_t size) {
  uint32_t count = 0;
  for (int64_t i = 0; i < size; ++i) count += flags[i];
  return count;
}

/// From the first flag that is set to the last. There must be one.
Range bounds_of_flags(const uint8_t* flags, int64_t size) {
  const auto* first = static_cast<const uint8_t*>(std::memchr(flags, 1, static_cast<size_t>(size)));
  const auto* bytes = reinterpret_cast<const std::byte*>(flags);
  while (size >= 8 && load_unaligned<uint64_t>(bytes + size - 8) == 0) size -= 8;
  while (flags[size - 1] == 0) --size;
  return {first - flags, size};
}

}  // namespace

void copy_row(const ConstMatrix& from, int64_t row, std::byte* to) {
  const int64_t size = size_of(from.dtype);
  if (from.cols > 0 && from.col_stride == size) {
    std::memcpy(to, from.at(row, 0), static_cast<size_t>(from.cols * size));
    return;
  }
  for (int64_t col = 0; col < from.cols; ++col) {
    std::memcpy(to + col * size, from.at(row, col), static_cast<size_t>(size));
  }
}

Visibility::Visibility(const AttentionProblem& problem, int64_t most_positions, Carver& memory)
    : problem_(problem),
      ranges_(memory.take<Range>(most_positions)),
      counts_(memory.take<int64_t>(most_positions)),
      flags_(memory.take<uint8_t>(
          problem.mask >= MaskKind::by_query ? most_positions * problem.most_keys : 0)),
      seen_(memory.take<uint8_t>(problem.mask != MaskKind::none ? problem.most_keys : 0)),
      list_(memory.take<int32_t>(problem.mask != MaskKind::none ? problem.most_keys : 0)) {}

Range Visibility::unmasked_range(const AttentionTile& tile, int64_t position) const {
  const int64_t keys = tile.sequence.k.first.rows;
  if (!problem_.causal) return {0, keys};
  const int64_t end = std::max<int64_t>(keys - tile.sequence.q.first.rows + position + 1, 0);
  return {std::max<int64_t>(end - problem_.window, 0), end};
}

/// Fills the flags of each position, and narrows its range to its first and last visible key.
void Visibility::read_rows(const AttentionTile& tile) {
  const ConstMatrix mask = tile.sequence.mask[tile.heads.begin];
  std::fill_n(seen_, span_.size(), 0);
  for (int64_t i = 0; i < tile.positions.size(); ++i) {
    Range& range = ranges_[i];
    uint8_t* __restrict flags = flags_ + i * span_.size() + (range.begin - span_.begin);
    uint8_t* __restrict seen = seen_ + (range.begin - span_.begin);
    read_flags(mask, tile.positions.begin + i, range, flags);
    counts_[i] = count_flags(flags, range.size());
    const Range bounds = counts_[i] > 0 ? bounds_of_flags(flags, range.size()) : Range{};
    for (int64_t key = bounds.begin; key < bounds.end; ++key) seen[key] |= flags[key];
    range = {range.begin + bounds.begin, range.begin + bounds.end};
  }
}

void Visibility::number_keys() {
  count_ = count_flags(seen_, span_.size());
  const Range bounds = count_ > 0 ? bounds_of_flags(seen_, span_.size()) : Range{};
  first_key_ = span_.begin + bounds.begin;
  is_listed_ = count_ < bounds.size();
  for (int64_t at = bounds.begin, number = 0; is_listed_ && at < bounds.end; ++at) {
    list_[number] = static_cast<int32_t>(span_.begin + at);
    number += seen_[at];
  }
}

/// How many numbered keys come before this one.
int64_t Visibility::number_of(int64_t key) const {
  if (is_listed_) return std::lower_bound(list_, list_ + count_, key) - list_;
  return std::clamp<int64_t>(key - first_key_, 0, count_);
}

void Visibility::describe(const AttentionTile& tile) {
  const int64_t positions = tile.positions.size();
  for (int64_t i = 0; i < positions; ++i)
    ranges_[i] = unmasked_range(tile, tile.positions.begin + i);
  span_ = {ranges_[0].begin, ranges_[positions - 1].end};
  first_key_ = 0;
  is_listed_ = has_holes_ = false;
  if (problem_.mask == MaskKind::none) return;

  const bool by_rows = problem_.mask != MaskKind::by_key;
  by_rows ? read_rows(tile) : read_flags(tile.sequence.mask.first, 0, span_, seen_);
  number_keys();
  for (int64_t i = 0; i < positions; ++i) {
    ranges_[i] = {number_of(ranges_[i].begin), number_of(ranges_[i].end)};
    has_holes_ |= by_rows && counts_[i] < ranges_[i].size();
  }
}

Range Visibility::block_from(int64_t position, int64_t number) const {
  const Range all = ranges_[position];
  if (!has_holes_ || counts_[position] == all.size()) return all.piece(number, kKeyBlock);
  while (number < all.end && !sees(position, number)) ++number;
  Range block{number, number};
  for (int64_t count = 0; count < kKeyBlock && block.end < all.end; ++block.end) {
    count += static_cast<int64_t>(sees(position, block.end));
  }
  return block;
}

ConstMatrix Visibility::rows_of(const ConstMatrix& all, Range numbers, std::byte* staging) const {
  if (key(numbers.end - 1) - key(numbers.begin) < numbers.size()) {
    return all.block(key(numbers.begin), 0, numbers.size(), all.cols);
  }
  const Matrix staged = Matrix::row_major(staging, all.dtype, numbers.size(), all.cols);
  for (int64_t row = 0; row < staged.rows; ++row) {
    copy_row(all, key(numbers.begin + row), staged.at(row, 0));
  }
  return staged;
}

}  // namespace slantile::cpu
