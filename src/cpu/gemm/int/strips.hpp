// Quantised weights in strips of kBlockWidth rows, which is the form that PackedQuantizedView
// describes and that the kernels read.
#pragma once

#include <array>

#include "base/math.hpp"
#include "cpu/dispatch.hpp"
#include "runtime/context.hpp"
#include "slantile/quant.hpp"

namespace slantile::cpu {

/// Copies `size` bytes of a row from `col` on, with zeros for those past its end.
void copy_padded(const ConstMatrix& from, int64_t row, int64_t col, int64_t size, std::byte* to);

/// The strips from the one that starts at `first_row`, and from `word` on.
Strips strips_at(const PackedQuantizedView& w, int64_t first_row, int64_t word);

/// Up to one block of K of one strip of plain weights, put in the packed order.
class StripBlock {
 public:
  StripBlock(const Isa& isa, const ConstQuantized& w, int64_t first_row, Range words);

  [[nodiscard]] Strips view() const {
    return {reinterpret_cast<const std::byte*>(codes_.data()), 0, scales_.data(), 0};
  }

 private:
  alignas(kCacheLine) std::array<float, 2 * kKcWords * kBlockWidth> codes_;
  std::array<std::byte, kGroupsPerKc * kBlockWidth> scales_;
};

/// Writes the plain form of `words` of one row, which are whole groups: its codes, and its scale or
/// those of the groups. The bits of a byte above its code are arbitrary.
void unpack_row(const PackedQuantizedView& w, int64_t row, Range words, std::byte* codes,
                std::byte* scales);

/// Writes the packed form of `w`. The arguments have been checked.
void pack_weights(const Context& context, const ConstQuantized& w, std::byte* codes,
                  std::byte* scales);

}  // namespace slantile::cpu
