#include "cpu/gemm/int/strips.hpp"

#include <algorithm>
#include <cstring>

#include "format/floats.hpp"

namespace slantile::cpu {
namespace {

int64_t words_of(int64_t cols) { return ceil_div(cols, kMxBlock) * kGroupWords; }

/// Turns a strip of byte codes, in which each line holds the next four of each row, into lines of
/// packed codes. Those take no more room, so it works in place.
void pack_byte_codes(int bits, int64_t groups, std::byte* lines) {
  using Lanes = uint32_t __attribute__((vector_size(16)));
  const uint32_t mask = ((1U << bits) - 1) * 0x01010101U;
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t at = 0; at < kStripLineBytes; at += int64_t{sizeof(Lanes)}) {
      const std::byte* from = lines + group * kGroupSteps * kStripLineBytes + at;
      Lanes packed[kGroupSteps + 1] = {};
      for (int step = 0; step < kGroupSteps; ++step) {
        const auto alternate = [&](int line) {
          const Lanes bytes = load_unaligned<Lanes>(from + line * kStripLineBytes) >> step % 2 * 8;
          return (bytes & 0xff) | (bytes >> 8 & 0xff00);
        };
        const Lanes codes = (alternate(step & ~1) | alternate(step | 1) << 16) & mask;
        const int shift = step * bits % 8;
        const uint32_t low_bits = (0xffU >> shift) * 0x01010101U;
        packed[step * bits / 8] |= (codes & low_bits) << shift;
        packed[step * bits / 8 + 1] |= (codes & ~low_bits) >> (8 - shift);
      }
      for (int line = 0; line < bits; ++line) {
        store_unaligned(lines + (group * bits + line) * kStripLineBytes + at, packed[line]);
      }
    }
  }
}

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
  const int64_t first = first_row / kBlockWidth * words + word;
  const int bits = traits_of(w.format).bits;
  return {w.codes + strip_bytes(bits, first), strip_bytes(bits, words),
          has_group_scales(w.format) ? w.scales + first / kGroupWords * kBlockWidth : nullptr,
          words / kGroupWords * kBlockWidth};
}

StripBlock::StripBlock(const Isa& isa, const ConstQuantized& w, int64_t first_row, Range words) {
  const int64_t rows = smaller(kBlockWidth, w.rows() - first_row);
  const int64_t first_byte = code_cols(w.format, words.begin * kWordValues);
  const int64_t row_bytes = code_cols(w.format, words.size() * kWordValues);
  ConstMatrix from = ConstMatrix::col_major(w.codes.at(first_row, first_byte), DType::f32,
                                            row_bytes / kWordBytes, kBlockWidth);
  from.col_stride = w.codes.row_stride;
  std::array<std::byte, kBlockWidth * kKcWords * kWordValues> staged;
  if (rows < kBlockWidth || w.codes.col_stride != 1 || first_byte + row_bytes > w.codes.cols) {
    for (int64_t row = 0; row < rows; ++row) {
      copy_padded(w.codes, first_row + row, first_byte, row_bytes, staged.data() + row * row_bytes);
    }
    std::fill_n(staged.begin() + rows * row_bytes, (kBlockWidth - rows) * row_bytes, std::byte{});
    from.data = staged.data();
    from.col_stride = row_bytes;
  }
  // The f32 packer transposes words without touching their bits.
  isa.kernels->gemm.pack_a(from, codes_.data(), kBlockWidth);
  if (has_byte_codes(w.format)) {
    pack_byte_codes(traits_of(w.format).bits, words.size() / kGroupWords,
                    reinterpret_cast<std::byte*>(codes_.data()));
  }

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

void unpack_row(const PackedQuantizedView& w, int64_t row, Range words, std::byte* codes,
                std::byte* scales) {
  const int bits = traits_of(w.format).bits;
  const Strips strip = strips_at(w, row, words.begin);
  const std::byte* from = strip.codes + row % kBlockWidth * kWordBytes;
  if (!has_group_scales(w.format)) std::memcpy(scales, w.scales + row * F32::kSize, F32::kSize);
  for (int64_t group = 0; group < words.size() / kGroupWords; ++group) {
    if (has_group_scales(w.format)) {
      scales[group] = strip.scales[group * kBlockWidth + row % kBlockWidth];
    }
    for (int64_t j = 0; j < kWordBytes; ++j) {
      uint64_t fields = 0;
      for (int line = 0; line < bits; ++line) {
        fields |= static_cast<uint64_t>(from[(group * bits + line) * kStripLineBytes + j])
                  << 8 * line;
      }
      for (int64_t word = 0; word < kGroupWords; ++word, fields >>= 2 * bits) {
        const int64_t pair = (group * kGroupWords + word) * kWordBytes + j;
        if (has_byte_codes(w.format)) {
          codes[2 * pair] = static_cast<std::byte>(fields);
          codes[2 * pair + 1] = static_cast<std::byte>(fields >> bits);
        } else {
          codes[pair] = static_cast<std::byte>(fields);
        }
      }
    }
  }
}

void pack_weights(const Context& context, const ConstQuantized& w, std::byte* codes,
                  std::byte* scales) {
  const Range all{0, words_of(w.cols)};
  const bool grouped = has_group_scales(w.format);
  const int bits = traits_of(w.format).bits;
  if (grouped && all.empty()) return;
  const auto pack_strip = [&](int64_t /*worker*/, int64_t strip) {
    const int64_t first_row = strip * kBlockWidth;
    for (int64_t word = 0; word < all.end; word += kKcWords) {
      const Range words = all.piece(word, kKcWords);
      const StripBlock block(context.isa, w, first_row, words);
      const int64_t first = strip * all.end + word;
      std::copy_n(block.view().codes, strip_bytes(bits, words.size()),
                  codes + strip_bytes(bits, first));
      if (!grouped) continue;
      std::copy_n(block.view().scales, words.size() / kGroupWords * kBlockWidth,
                  scales + first / kGroupWords * kBlockWidth);
    }
    for (int64_t row = first_row; !grouped && row < first_row + kBlockWidth; ++row) {
      write(F32{}, scales + row * F32::kSize,
            row < w.rows() ? read(F32{}, w.scales.at(row, 0)) : 0);
    }
  };
  context.parallel_for(ceil_div(w.rows(), kBlockWidth), context.threads, pack_strip);
}

}  // namespace slantile::cpu
