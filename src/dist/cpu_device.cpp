#include "dist/cpu_device.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/math.hpp"
#include "cpu/context.hpp"
#include "dist/leak.hpp"
#include "ops/checks/views.hpp"
#include "ops/planning.hpp"
#include "slantile/matmul.hpp"
#include "slantile/pack.hpp"

namespace slantile::dist {
namespace {

/// A copy or a sum uses one thread for every this many elements.
constexpr int64_t kElementsPerThread = int64_t{1} << 16;

int64_t threads_for(const cpu::Context& context, const Matrix& out) {
  return std::clamp<int64_t>(out.rows * out.cols / kElementsPerThread, 1, context.threads);
}

/// Adds the parts a tile at a time, in L1, with the kernels that begin and end a product.
class Adder {
 public:
  Adder(const cpu::Isa& isa, std::span<const ConstMatrix> parts,
        const std::optional<ConstVector>& bias, const Matrix& out)
      : kernels_(*isa.kernels),
        parts_(parts),
        bias_(bias),
        out_(out),
        stride_(smaller(round_up(out.cols, kernels_.gemm.shape.nr), kMostCols)),
        across_(ceil_div(out.cols, stride_)) {}

  [[nodiscard]] int64_t tiles() const { return ceil_div(out_.rows, kTile / stride_) * across_; }

  void add_tile(int64_t tile) const {
    const int64_t height = kTile / stride_;
    const Range rows = Range{0, out_.rows}.piece(tile / across_ * height, height);
    const Range cols = Range{0, out_.cols}.piece(tile % across_ * stride_, stride_);
    const auto of = [&](const auto& matrix) {
      return matrix.block(rows.begin, cols.begin, rows.size(), cols.size());
    };
    alignas(kCacheLine) std::array<float, kTile> total;
    alignas(kCacheLine) std::array<float, kTile> term;
    const Matrix total_view =
        Matrix::row_major(total.data(), DType::f32, rows.size(), cols.size(), stride_);

    widen(of(parts_.front()), total.data());
    for (const ConstMatrix& part : parts_.subspan(1)) {
      widen(of(part), term.data());
      kernels_.epilogue({.acc = reinterpret_cast<const std::byte*>(term.data()),
                         .acc_stride = stride_,
                         .out = total_view,
                         .addend = total_view,
                         .beta = 1});
    }
    if (bias_) widen(ops::as_row(bias_->slice(cols.begin, cols.size())), term.data());
    kernels_.epilogue({.acc = total_view.data,
                       .acc_stride = stride_,
                       .out = of(out_),
                       .bias = bias_ ? term.data() : nullptr});
  }

 private:
  static constexpr int64_t kTile = 2048;
  static constexpr int64_t kMostCols = 1024;

  void widen(const ConstMatrix& from, float* to) const { kernels_.gemm.pack_a(from, to, stride_); }

  const cpu::KernelTable& kernels_;
  std::span<const ConstMatrix> parts_;
  const std::optional<ConstVector>& bias_;
  Matrix out_;
  int64_t stride_;
  int64_t across_;
};

bool has_plain_rows(const ConstMatrix& matrix) {
  return matrix.blocked == Blocked::none && matrix.col_stride == size_of(matrix.dtype);
}

}  // namespace

void CpuDevice::check() const { cpu::default_context(); }

int64_t CpuDevice::chunks_for(int64_t m, int64_t k, int64_t n) const {
  // A shorter product cannot hide its reading of `b` behind its arithmetic.
  constexpr int64_t kMinRows = 128;
  // A chunk needs this many multiply-adds to dwarf the cost of starting a message.
  constexpr double kMinWork = 0x1p27;
  constexpr double kMaxChunks = 32;
  const double work = static_cast<double>(m) * static_cast<double>(k) * static_cast<double>(n);
  return smaller(m / kMinRows, static_cast<int64_t>(std::min(work / kMinWork, kMaxChunks)));
}

std::byte* CpuDevice::ReusedBuffer::at_least(int64_t bytes) {
  if (bytes > size) {
    *this = {};
    *this = {allocate(bytes), bytes};
  }
  return memory.get();
}

std::byte* CpuDevice::workspace(int64_t bytes) { return workspace_.at_least(bytes); }

void CpuDevice::abandon_workspace() noexcept {
  leak(workspace_.memory);
  workspace_.size = 0;
}

ConstMatrix CpuDevice::pack(const ConstMatrix& b, int64_t products) {
  // The copy takes about as long as this many products gain from it.
  const Layout layout = ops::layout_of(b);
  const int64_t min_products = layout == Layout::strided ? 3 : layout == Layout::row ? 7 : 16;
  if (products < min_products || b.blocked != Blocked::none || b.empty()) return b;
  try {
    std::byte* room = packed_.at_least(nz_bytes(b.dtype, b.rows, b.cols));
    return to_nz(b, room);
  } catch (const Error&) {
    return b;  // no memory for the copy, and the original will do
  }
}

void CpuDevice::multiply(const ConstMatrix& a, const ConstMatrix& b,
                         const std::optional<ConstVector>& bias, const Matrix& out) {
  matmul(a, b, out, {.bias = bias});
}

void CpuDevice::copy(const ConstMatrix& from, const Matrix& to) {
  if (!has_plain_rows(from) || !has_plain_rows(to)) return from_nz(from, to);
  const auto row_bytes = static_cast<size_t>(to.cols * size_of(to.dtype));
  const cpu::Context context = cpu::default_context();
  const int64_t threads = threads_for(context, to);
  context.parallel_for(threads, threads, [&](int64_t /*worker*/, int64_t part) {
    for (int64_t row = to.rows * part / threads; row < to.rows * (part + 1) / threads; ++row) {
      std::memcpy(to.at(row, 0), from.at(row, 0), row_bytes);
    }
  });
}

void CpuDevice::add(std::span<const ConstMatrix> parts, const std::optional<ConstVector>& bias,
                    const Matrix& out) {
  constexpr int64_t kTilesPerTask = 16;
  const cpu::Context context = cpu::default_context();
  const Adder adder(context.isa, parts, bias, out);
  const Range all{0, adder.tiles()};
  const auto add_tiles = [&](int64_t /*worker*/, int64_t task) {
    const Range tiles = all.piece(task * kTilesPerTask, kTilesPerTask);
    for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) adder.add_tile(tile);
  };
  context.parallel_for(ceil_div(all.size(), kTilesPerTask), threads_for(context, out), add_tiles);
}

}  // namespace slantile::dist
