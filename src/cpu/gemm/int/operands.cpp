#include "cpu/gemm/int/operands.hpp"

#include <array>

#include "cpu/gemm/int/strips.hpp"

namespace slantile::cpu {

ConstMatrix IntOperands::b_of(const Segment& segment) const {
  const int64_t words = depth() / kWordValues;
  if (!plain_.empty()) {
    const ConstQuantized& w = plain_[static_cast<size_t>(segment.b_entry)];
    const DType word = has_byte_codes(w.format) ? DType::u64 : DType::u32;
    return {w.codes.data,      word, words, w.rows(), size_of(word) * w.codes.col_stride,
            w.codes.row_stride};
  }
  // With more than four bits, only the addresses at which a strip's groups start are true.
  const PackedQuantizedView& w = packed_[static_cast<size_t>(segment.b_entry)];
  const int64_t stride = strip_bytes(traits_of(w.format).bits, kGroupWords) / kGroupWords;
  return {w.codes, DType::u32, words, w.rows, stride, kWordBytes, Blocked::cols, words * stride};
}

ConstMatrix IntOperands::a_memory(const Segment& segment, Range rows, Range depth) const {
  if (!gather_.rows.empty()) return {};
  const RowRun run = segment.first_run(rows);
  const Range bytes = Range{0, x_.codes.cols}.piece(code_cols(x_.format, depth.begin),
                                                    code_cols(x_.format, depth.size()));
  return x_.codes.block(run.row, bytes.begin, run.count, bytes.size());
}

/// Packs one block of K, from value `first` on.
void IntOperands::pack_row(int64_t row, int64_t first, PackedIntRow& to) const {
  constexpr int64_t kValues = kKcWords * kWordValues;
  const int64_t count = smaller(kValues, x_.cols - first);
  const int64_t first_byte = code_cols(x_.format, first);
  const std::byte* codes = x_.codes.at(row, first_byte);
  std::array<std::byte, kValues> staged;
  if (count < kValues || x_.codes.col_stride != 1) {
    // Zeros past the end, in a spare nibble too, cancel whatever the weights hold there.
    copy_padded(x_.codes, row, first_byte, code_cols(x_.format, kValues), staged.data());
    if (!has_byte_codes(x_.format) && count % 2 != 0) {
      staged[static_cast<size_t>(count / 2)] &= std::byte{0xf};
    }
    codes = staged.data();
  }
  std::array<std::byte, kGroupsPerKc> scales;
  if (has_group_scales(x_.format)) {
    copy_padded(x_.scales, row, first / kMxBlock, kGroupsPerKc, scales.data());
  }
  kernels_.pack_a(codes, scales.data(), to);
}

void IntOperands::pack_a(const Segment& segment, Range rows, Range depth, std::byte* to) const {
  auto* packed = reinterpret_cast<PackedIntRow*>(to);
  segment.for_each_run(rows, [&](int64_t /*entry*/, Range run, int64_t /*offset*/) {
    for (int64_t row = run.begin; row < run.end; ++row) {
      pack_row(gather_.rows.empty() ? row : gather_.rows[static_cast<size_t>(row)], depth.begin,
               *packed++);
    }
  });
}

void IntOperands::pack_b(const BlockOfB& b, std::byte* to) const {
  const auto entry = static_cast<size_t>(b.entry);
  const Range words{b.k / kWordValues, b.k / kWordValues + b.matrix.rows};
  const int64_t last_strip = (b.matrix.cols - 1) / kBlockWidth * kBlockWidth;
  // The last strip also fills the rest of its panel, whose lanes reach no output.
  for (int64_t col = 0; col < round_up(b.matrix.cols, shape().nr); col += kBlockWidth) {
    const int64_t first_row = b.col + smaller(col, last_strip);
    if (plain_.empty()) {
      kernels_.pack_b(strips_at(packed_[entry], first_row, words.begin), words.size(), col, to);
    } else {
      const StripBlock block(isa_, plain_[entry], first_row, words);
      kernels_.pack_b(block.view(), words.size(), col, to);
    }
  }
}

bool IntOperands::multiply(const MicrokernelArgs& args) const {
  MicrokernelArgs in_words = args;
  in_words.depth /= kWordValues;
  kernels_.ukernel(in_words);
  return true;
}

bool IntOperands::gemv(const GemvArgs& args, const BlockOfB& b) const {
  kernels_.gemv(args, strips_at(packed_[static_cast<size_t>(b.entry)], b.col, b.k / kWordValues));
  return true;
}

std::optional<IntScales> IntOperands::scales(const Segment& segment) const {
  if (has_group_scales(x_.format)) return {};
  const auto first_column = [](const ConstMatrix& matrix) {
    return ConstVector{matrix.data, matrix.dtype, matrix.rows, matrix.row_stride};
  };
  const auto entry = static_cast<size_t>(segment.b_entry);
  return IntScales{
      gather_.rows.empty()
          ? first_column(x_.scales)
          : ConstVector::contiguous(gather_.scales.data(), DType::f32, std::ssize(gather_.scales)),
      plain_.empty()
          ? ConstVector::contiguous(packed_[entry].scales, DType::f32, packed_[entry].rows)
          : first_column(plain_[entry].scales)};
}

}  // namespace slantile::cpu
