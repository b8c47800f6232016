#include "cpu/gemm/int/strips.hpp"

#include <algorithm>
#include <cstring>

#include "format/floats.hpp"

namespace slantile::cpu {
namespace {

constexpr int64_t kRowBytes = kKcWords * kWordBytes;

int64_t words_of(int64_t cols) { return ceil_div(cols, kMxBlock) * kGroupWords; }

}  // namespace

void copy_padded(const ConstMatrix& from, int64_t row, int64_t col, int64_t size, std::byte* to) {
  const int64_t count = smaller(size, from.cols - col);
  const std::byte* first = from.at(row, col);
  if (from.col_stride == 1) {
    std::memcpy(to, first, static_cast<size_t>(count));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = first[i * from.col_stride];
  }
  std::fill(to + count, to + size, std::byte{});
}

Strips strips_at(const PackedQuantizedView& w, int64_t first_row, int64_t word) {
  const int64_t words = words_of(w.cols);
  const int64_t line = first_row / kBlockWidth * words + word;
  return {w.codes + line * kStripLineBytes, words * kStripLineBytes,
          has_group_scales(w.format) ? w.scales + line / kGroupWords * kBlockWidth : nullptr,
          words / kGroupWords * kBlockWidth};
}

StripBlock::StripBlock(const Isa& isa, const ConstQuantized& w, int64_t first_row, Range words) {
  const int64_t rows = smaller(kBlockWidth, w.rows() - first_row);
  const int64_t first_byte = words.begin * kWordBytes;
  ConstMatrix from = ConstMatrix::col_major(w.codes.at(first_row, first_byte), DType::f32,
                                            words.size(), kBlockWidth);
  from.col_stride = w.codes.row_stride;
  std::array<std::byte, kBlockWidth * kRowBytes> staged;
  if (rows < kBlockWidth || w.codes.col_stride != 1 || words.end * kWordBytes > w.codes.cols) {
    for (int64_t row = 0; row < rows; ++row) {
      copy_padded(w.codes, first_row + row, first_byte, kRowBytes, staged.data() + row * kRowBytes);
    }
    std::fill(staged.begin() + rows * kRowBytes, staged.end(), std::byte{});
    from.data = staged.data();
    from.col_stride = kRowBytes;
  }
  // The f32 packer transposes words without touching their bits.
  isa.kernels->gemm.pack_a(from, codes_.data(), kBlockWidth);

  if (!has_group_scales(w.format)) return;
  scales_.fill(std::byte{});
  const int64_t stride = w.scales.col_stride;
  for (int64_t row = 0; row < rows; ++row) {
    const std::byte* first = w.scales.at(first_row + row, words.begin / kGroupWords);
    for (int64_t group = 0; group < words.size() / kGroupWords; ++group) {
      scales_[static_cast<size_t>(group * kBlockWidth + row)] = first[group * stride];
    }
  }
}

void pack_weights(const Context& context, const ConstQuantized& w, std::byte* codes,
                  std::byte* scales) {
  const Range all{0, words_of(w.cols)};
  const bool grouped = has_group_scales(w.format);
  if (grouped && all.empty()) return;
  const auto pack_strip = [&](int64_t /*worker*/, int64_t strip) {
    const int64_t first_row = strip * kBlockWidth;
    for (int64_t word = 0; word < all.end; word += kKcWords) {
      const Range words = all.piece(word, kKcWords);
      const StripBlock block(context.isa, w, first_row, words);
      const int64_t line = strip * all.end + word;
      std::copy_n(block.view().codes, words.size() * kStripLineBytes,
                  codes + line * kStripLineBytes);
      if (!grouped) continue;
      std::copy_n(block.view().scales, words.size() / kGroupWords * kBlockWidth,
                  scales + line / kGroupWords * kBlockWidth);
    }
    for (int64_t row = first_row; !grouped && row < first_row + kBlockWidth; ++row) {
      write(F32{}, scales + row * F32::kSize,
            row < w.rows() ? read(F32{}, w.scales.at(row, 0)) : 0);
    }
  };
  context.parallel_for(ceil_div(w.rows(), kBlockWidth), context.threads, pack_strip);
}

}  // namespace slantile::cpu
