#include "cpu/gemm/int/operands.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/gemm/gemm.hpp"
#include "cpu/quantize/encoder.hpp"
#include "format/floats.hpp"

namespace slantile::cpu {
namespace {

constexpr int64_t kLineBytes = kBlockWidth * kWordBytes;
constexpr int64_t kRowBytes = kCodeBlock * kWordBytes;

int64_t words_of(int64_t cols) { return ceil_div(cols, kMxBlock) * kMxWords; }

/// Copies `size` bytes of a row from `col` on, with zeros for those past its end.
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

/// Up to one block of one strip of plain weights, put in the packed order.
class StripBlock {
 public:
  StripBlock(const GemmKernels& gemm, const ConstQuantized& w, int64_t first_row, Range words) {
    const int64_t rows = smaller(kBlockWidth, w.rows() - first_row);
    const int64_t first_byte = words.begin * kWordBytes;
    ConstMatrix from{w.codes.at(first_row, first_byte),
                     DType::f32,
                     words.size(),
                     kBlockWidth,
                     kWordBytes,
                     w.codes.row_stride};
    std::array<std::byte, kBlockWidth * kRowBytes> staged;
    if (rows < kBlockWidth || w.codes.col_stride != 1 || words.end * kWordBytes > w.codes.cols) {
      for (int64_t row = 0; row < rows; ++row) {
        copy_padded(w.codes, first_row + row, first_byte, kRowBytes,
                    staged.data() + row * kRowBytes);
      }
      std::fill(staged.begin() + rows * kRowBytes, staged.end(), std::byte{});
      from.data = staged.data();
      from.col_stride = kRowBytes;
    }
    // Words move as f32 values do, which `widen` transposes without touching their bits.
    widen_rows(gemm, from, codes_.data(), kBlockWidth);

    if (w.format != QuantFormat::mxfp4) return;
    scales_.fill(std::byte{});
    const int64_t stride = w.scales.col_stride;
    for (int64_t row = 0; row < rows; ++row) {
      const std::byte* first = w.scales.at(first_row + row, words.begin / kMxWords);
      for (int64_t block = 0; block < words.size() / kMxWords; ++block) {
        scales_[static_cast<size_t>(block * kBlockWidth + row)] = first[block * stride];
      }
    }
  }

  [[nodiscard]] Strips view() const {
    return {reinterpret_cast<const std::byte*>(codes_.data()), 0, scales_.data(), 0};
  }

 private:
  alignas(kCacheLine) std::array<float, kCodeBlock * kBlockWidth> codes_;
  std::array<std::byte, kMxPerBlock * kBlockWidth> scales_;
};

/// The weights of a call, in either form.
struct Weights {
  ConstMatrix words;            ///< [K in words, O], as the driver sees them
  ConstMatrix int_scales;       ///< [1, O]
  const ConstQuantized* plain;  ///< null if they are packed
  Strips packed;
};

class CodeProduct final : public Product {
 public:
  CodeProduct(const Isa& isa, const ConstQuantized& x, const Weights& w, const Matrix& out,
              const std::optional<ConstVector>& bias)
      : gemm_(isa.kernels->gemm),
        table_(*isa.quant),
        kernels_(table_.by_format[static_cast<size_t>(x.format)]),
        x_(x),
        w_(w),
        out_(out),
        bias_(bias) {}

  [[nodiscard]] KernelShape shape() const override { return quant_kernel_shape(table_); }

  [[nodiscard]] ConstMatrix b_of(const Segment& /*segment*/) const override { return w_.words; }

  void pack_a(const Segment& /*segment*/, Range rows, Range depth, std::byte* to) const override {
    constexpr int64_t kValues = kCodeBlock * kWordValues;
    const int64_t first = depth.begin * kWordValues;
    const int64_t count = smaller(kValues, x_.cols - first);
    const int64_t first_byte = code_cols(x_.format, first);
    std::array<std::byte, kValues> staged;
    std::array<std::byte, kMxPerBlock> scales;
    for (int64_t row = rows.begin; row < rows.end; ++row, to += sizeof(CodeRow)) {
      const std::byte* codes = x_.codes.at(row, first_byte);
      if (count < kValues || x_.codes.col_stride != 1) {
        // Zeros past the end, a spare nibble too, cancel whatever the weights hold there.
        copy_padded(x_.codes, row, first_byte, code_cols(x_.format, kValues), staged.data());
        if (x_.format != QuantFormat::int8 && count % 2 != 0) {
          staged[static_cast<size_t>(count / 2)] &= std::byte{0xf};
        }
        codes = staged.data();
      }
      if (is_mx()) copy_padded(x_.scales, row, first / kMxBlock, kMxPerBlock, scales.data());
      kernels_.pack_a(codes, scales.data(), *reinterpret_cast<CodeRow*>(to));
    }
  }

  void pack_b(const ConstMatrix& b, Corner corner, std::byte* to) const override {
    // The last strip also fills the rest of its panel, whose lanes reach no output.
    for (int64_t col = 0; col < round_up(b.cols, table_.panel_cols); col += kBlockWidth) {
      const Corner at{corner.k,
                      corner.col + smaller(col, (b.cols - 1) / kBlockWidth * kBlockWidth)};
      if (w_.plain == nullptr) {
        kernels_.pack_b(strips_at(at), b.rows, col, to);
      } else {
        const StripBlock block(gemm_, *w_.plain, at.col, {at.k, at.k + b.rows});
        kernels_.pack_b(block.view(), b.rows, col, to);
      }
    }
  }

  void multiply(const BlockProduct& product) const override { kernels_.multiply(product); }

  [[nodiscard]] bool can_stream(const ConstMatrix& /*b*/) const override {
    return w_.plain == nullptr;
  }
  void stream(const StreamProduct& product, Corner corner) const override {
    kernels_.stream(product, strips_at(corner));
  }

  void finish(const Tile& part, const std::byte* sums, int64_t sums_stride) const override {
    constexpr int64_t kPiece = 512;
    std::array<float, kPiece> scales;
    std::array<float, kPiece> bias;
    for (int64_t col = part.cols.begin; col < part.cols.end; col += kPiece) {
      const int64_t cols = smaller(kPiece, part.cols.end - col);
      if (!is_mx()) widen_rows(gemm_, w_.int_scales.block(0, col, 1, cols), scales.data(), 0);
      if (bias_) {
        widen_rows(gemm_, {bias_->at(col), bias_->dtype, 1, cols, 0, bias_->stride}, bias.data(),
                   0);
      } else {
        std::fill_n(bias.data(), round_up(cols, kBlockWidth), 0.0F);
      }
      kernels_.finish({sums + (col - part.cols.begin) * F32::kSize, sums_stride,
                       x_.scales.block(part.rows.begin, 0, part.rows.size(), is_mx() ? 0 : 1),
                       scales.data(), bias.data(),
                       out_.block(part.rows.begin, col, part.rows.size(), cols)});
    }
  }

  [[nodiscard]] ConstMatrix a_memory(const Segment& /*segment*/, Range rows,
                                     Range depth) const override {
    const Range bytes =
        Range{0, x_.codes.cols}.piece(code_cols(x_.format, depth.begin * kWordValues),
                                      code_cols(x_.format, depth.size() * kWordValues));
    return x_.codes.block(rows.begin, bytes.begin, rows.size(), bytes.size());
  }
  [[nodiscard]] ConstMatrix out_memory(const Tile& part) const override {
    return out_.block(part.rows.begin, part.cols.begin, part.rows.size(), part.cols.size());
  }

 private:
  [[nodiscard]] bool is_mx() const { return x_.format == QuantFormat::mxfp4; }

  [[nodiscard]] Strips strips_at(Corner corner) const {
    Strips strips = w_.packed;
    const int64_t strip = corner.col / kBlockWidth;
    strips.codes += strip * strips.code_stride + corner.k * kLineBytes;
    if (is_mx()) strips.scales += strip * strips.scale_stride + corner.k / kMxWords * kBlockWidth;
    return strips;
  }

  const GemmKernels& gemm_;
  const QuantKernels& table_;
  const CodeKernels& kernels_;
  const ConstQuantized& x_;
  const Weights& w_;
  const Matrix& out_;
  const std::optional<ConstVector>& bias_;
};

void run(const Context& context, const ConstQuantized& x, const Weights& w, const Matrix& out,
         const std::optional<ConstVector>& bias, const Plan& plan) {
  if (out.empty()) return;
  const CodeProduct product(context.isa, x, w, out, bias);
  Segment segment{.rows = out.rows, .cols = out.cols, .depth = w.words.rows};
  run_tiles(context, product, {&segment, 1}, plan);
}

}  // namespace

KernelShape quant_kernel_shape(const QuantKernels& table) {
  return {table.tile_rows, table.panel_cols, table.stream_rows, kCodeBlock,
          sizeof(CodeRow), kCodeColBytes,    table.speedup,     kWordValues};
}

void pack_weights(const Context& context, const ConstQuantized& w, std::byte* codes,
                  std::byte* scales) {
  const Range all{0, words_of(w.cols)};
  const bool is_mx = w.format == QuantFormat::mxfp4;
  if (is_mx && all.empty()) return;
  const auto pack_strip = [&](int64_t /*worker*/, int64_t strip) {
    const int64_t first_row = strip * kBlockWidth;
    for (int64_t word = 0; word < all.end; word += kCodeBlock) {
      const Range words = all.piece(word, kCodeBlock);
      const StripBlock block(context.isa.kernels->gemm, w, first_row, words);
      const int64_t line = strip * all.end + word;
      std::copy_n(block.view().codes, words.size() * kLineBytes, codes + line * kLineBytes);
      if (!is_mx) continue;
      std::copy_n(block.view().scales, words.size() / kMxWords * kBlockWidth,
                  scales + line / kMxWords * kBlockWidth);
    }
    for (int64_t row = first_row; !is_mx && row < first_row + kBlockWidth; ++row) {
      write(F32{}, scales + row * F32::kSize,
            row < w.rows() ? read(F32{}, w.scales.at(row, 0)) : 0);
    }
  };
  context.parallel_for(ceil_div(w.rows(), kBlockWidth), context.threads, pack_strip);
}

void quant_matmul(const Context& context, const ConstQuantized& x, const ConstQuantized& w,
                  const Matrix& out, const std::optional<ConstVector>& bias, const Plan& plan) {
  const ConstMatrix words{
      w.codes.data,      DType::u32, words_of(w.cols), w.rows(), kWordBytes * w.codes.col_stride,
      w.codes.row_stride};
  run(context, x, {words, w.scales.transposed(), &w, {}}, out, bias, plan);
}

void quant_matmul(const Context& context, const ConstQuantized& x, const PackedQuantizedView& w,
                  const Matrix& out, const std::optional<ConstVector>& bias, const Plan& plan) {
  const int64_t depth = words_of(w.cols);
  const Strips strips{w.codes, depth * kLineBytes, w.scales, depth / kMxWords * kBlockWidth};
  const ConstMatrix words{w.codes,    DType::u32, depth,         w.rows,
                          kLineBytes, kWordBytes, Blocked::cols, strips.code_stride};
  run(context, x, {words, ConstMatrix::row_major(w.scales, DType::f32, 1, w.rows), nullptr, strips},
      out, bias, plan);
}

}  // namespace slantile::cpu
