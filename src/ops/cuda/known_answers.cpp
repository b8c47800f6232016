// Every operand is a small multiple of a power of two, so every sum is exact in any order and with
// any rounding, and results are compared bit for bit. Every call names its plan, so none is tuned.
#include "ops/cuda/known_answers.hpp"

#include <algorithm>
#include <array>

#include "cuda/gemm/planner.hpp"
#include "cuda/hopper/kernels.hpp"
#include "cuda/quant/planner.hpp"
#include "format/codes.hpp"
#include "ops/cuda/test_rig.hpp"

namespace slantile::cuda {
namespace {

/// An integer from -4 to 4, which every type and format holds.
float noise(int64_t line, int64_t k) {
  const uint32_t bits = static_cast<uint32_t>(line * 4099 + k + 1) * 0x9e3779b1U;
  return static_cast<float>(static_cast<int>(((bits ^ bits >> 15) * 0x85ebca6bU >> 16) % 9) - 4);
}

// The rows of `a` repeat, and so do the columns of `b`, so the host sums only a small table. The
// periods are odd primes, so that no slip of a lane or a tile maps a row onto an equal one.
constexpr int64_t kRowPeriod = 13;
constexpr int64_t kColPeriod = 11;

float a_at(int64_t row, int64_t k) { return noise(row % kRowPeriod, k); }
float b_at(int64_t k, int64_t col) { return noise(kRowPeriod + col % kColPeriod, k); }
constexpr auto kA = [](int64_t row, int64_t k) { return a_at(row, k); };
constexpr auto kB = [](int64_t k, int64_t col) { return b_at(k, col); };

class Product {
 public:
  explicit Product(int64_t depth, Values a = kA, Values b = kB) {
    for (int64_t k = 0; k < depth; ++k) {
      std::array<float, kColPeriod> of_b{};
      for (int64_t col = 0; col < kColPeriod; ++col) of_b[col] = b(k, col);
      for (int64_t row = 0; row < kRowPeriod; ++row) {
        const float of_a = a(row, k);
        for (int64_t col = 0; col < kColPeriod; ++col) sums_[row][col] += of_a * of_b[col];
      }
    }
  }

  float operator()(int64_t row, int64_t col) const {
    return sums_[row % kRowPeriod][col % kColPeriod];
  }

 private:
  float sums_[kRowPeriod][kColPeriod]{};
};

ConstVector first_row(const Matrix& m) { return {m.data, m.dtype, m.cols, m.col_stride}; }

/// Two tiles with ragged edges, and more steps of K than the kernel has stages. The low bits of
/// `variant` choose the layouts, and whether K ends within a chunk.
void check_tile(Rig& rig, const Plan& plan, DType dtype, int variant) {
  rig.begin(name_of(dtype), " matmul on tiles of ", plan.tile_m, "x", plan.tile_n);
  const bool is_odd = variant % 2 == 1;
  const int64_t m = plan.tile_m - 8;
  const int64_t k = (plan.tile_m == 128 || dtype == DType::f32 ? 200 : 456) + (is_odd ? 3 : 0);
  const int64_t n = plan.tile_n + (is_odd ? 5 : 8);
  const Matrix a = (variant & 2) != 0 ? rig.put_by_cols(dtype, m, k, kA) : rig.put(dtype, m, k, kA);
  const Matrix b = is_odd ? rig.put_by_cols(dtype, k, n, kB) : rig.put(dtype, k, n, kB);
  const Matrix out = rig.put(variant % 3 == 0 ? DType::f32 : dtype, m, n);
  matmul(rig.stream, a, b, out, {first_row(rig.put(dtype, 1, n, kA)), 2, 0, plan});
  const Product product(k);
  rig.expect(out, [&](int64_t i, int64_t j) { return 2 * product(i, j) + a_at(0, j); });
}

/// More entries than the GPU holds blocks, masked and then grouped. The Hopper kernel takes
/// lengths, but no mask.
void check_batch(Rig& rig, const Plan& plan) {
  constexpr int64_t kRows = 3;
  const int64_t count = 2 * rig.gpu.multiprocessors + 9;
  rig.begin("a masked or grouped batch");
  const Matrix a = rig.put(DType::bf16, count * kRows, 8, kA);
  const Matrix out = rig.put(DType::f32, count * kRows, 8);
  const Matrix b = rig.put(DType::bf16, count * 8, 8,
                           [](int64_t row, int64_t col) { return b_at(row % 8, row / 8 + col); });
  const ConstBatch each_a(a.block(0, 0, kRows, 8), {{count, kRows * a.row_stride}});
  const ConstBatch each_b(b.block(0, 0, 8, 8), {{count, 8 * b.row_stride}});
  const Batch each_out(out.block(0, 0, kRows, 8), {{count, kRows * out.row_stride}});
  const Product product(8);
  const auto whole = [&](int64_t i, int64_t j) { return product(i, i / kRows + j); };
  const bool by_lengths = plan.kernel == Kernel::hopper;
  const auto length = [](int64_t /*row*/, int64_t entry) { return static_cast<float>(entry % 4); };
  const auto is_set = [&](int64_t entry, int64_t row) {
    return static_cast<float>(by_lengths ? int{row < entry % 4} : entry >> row & 1);
  };
  MaskedOptions options{.zero_invalid = true, .plan = plan};
  if (by_lengths) {
    options.lengths = first_row(rig.put(DType::u8, 1, count, length));
  } else {
    options.mask = rig.put(DType::u8, count, kRows, is_set);
  }
  masked_bmm(rig.stream, each_a, each_b, each_out, options);
  rig.expect(out, [&](int64_t i, int64_t j) {
    return is_set(i / kRows, i % kRows) != 0 ? whole(i, j) : 0;
  });
  const Matrix sizes = rig.put(DType::u8, 1, count, [](int64_t, int64_t) { return float{kRows}; });
  grouped_matmul(rig.stream, a, each_b, first_row(sizes), out, {.plan = plan});
  rig.expect(out, whole);
}

void check_copy_and_add(Rig& rig) {
  rig.begin("copy and add");
  const Matrix part = rig.put(DType::bf16, 5, 19, kA);
  const Matrix copied = rig.put(DType::bf16, 5, 19);
  const Matrix sum = rig.put(DType::f32, 5, 19);
  copy(rig.stream, part, copied);
  add(rig.stream, std::array<ConstMatrix, 2>{part, copied}, first_row(part), sum);
  rig.expect(sum, [](int64_t i, int64_t j) { return 2 * a_at(i, j) + a_at(0, j); });
}

void check_matmul(Rig& rig) {
  int variant = 0;
  for (const DType dtype : {DType::bf16, DType::f16, DType::f32}) {
    for (const Plan& plan : candidate_plans(rig.gpu, {1, 1, 1, dtype}, false)) {
      check_tile(rig, plan, dtype, variant++);
    }
  }
  check_batch(rig, model_plan(rig.gpu, {1, 1, 1}, false));
  check_copy_and_add(rig);
}

void check_dot(Rig& rig) {
  for (const auto& [dtype, size] : {std::pair{DType::bf16, 77}, {DType::f32, 8269}}) {
    rig.begin(name_of(dtype), " dot of ", size);
    const Matrix both = rig.put(dtype, 2, size, kA);
    const Matrix out = rig.put(DType::f32, 1, 1);
    dot(rig.stream, first_row(both), first_row(both.block(1, 0, 1, size)),
        reinterpret_cast<float*>(out.data));
    float sum = 0;
    for (int64_t k = 0; k < size; ++k) sum += a_at(0, k) * a_at(1, k);
    rig.expect(out, [&](int64_t, int64_t) { return sum; });
  }
}

using Codes = FunctionRef<uint32_t(int64_t row, int64_t col)>;

/// The bytes that hold rows of `cols` codes.
auto bytes_of(QuantFormat format, int64_t cols, Codes code) {
  return [=](int64_t row, int64_t at) {
    if (has_byte_codes(format)) return static_cast<float>(code(row, at) & 0xffU);
    const uint32_t high = 2 * at + 1 < cols ? code(row, 2 * at + 1) & 0xfU : 0;
    return static_cast<float>(high << 4 | (code(row, 2 * at) & 0xfU));
  };
}

/// Checks that `run` quantises `values` [rows, cols], and then that `dequantize` undoes it.
void expect_codes(Rig& rig, QuantFormat format, int64_t rows, int64_t cols, Values values,
                  FunctionRef<void(const Quantized&)> run) {
  const Quantized q{format, cols, rig.put(code_dtype(format), rows, code_cols(format, cols)),
                    rig.put(scale_dtype(format), rows, scale_cols(format, cols))};
  run(q);
  const bool is_mx = has_group_scales(format);
  const int64_t group = is_mx ? kMxBlock : cols;
  const int32_t qmax = largest_integer(format);
  std::vector<uint32_t> peaks(static_cast<size_t>(rows * q.scales.cols));
  const auto peak = [&](int64_t i, int64_t j) -> uint32_t& {
    return peaks[static_cast<size_t>(i * q.scales.cols + j / group)];
  };
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < cols; ++j)
      peak(i, j) = std::max(peak(i, j), magnitude_bits(values(i, j)));
  }
  const auto exponent = [&](int64_t i, int64_t j) { return mx_exponent(peak(i, j), mx_offset(0)); };
  const auto scale = [&](int64_t i, int64_t j) {
    return is_mx ? e8m0_value(exponent(i, j)) : int_scale(peak(i, j), 1, qmax);
  };
  const auto code = [&](int64_t i, int64_t j) {
    return is_mx ? mx_code(values(i, j), exponent(i, j))
                 : static_cast<uint32_t>(int_code(values(i, j), scale(i, j), qmax));
  };
  rig.expect(q.scales, [&](int64_t i, int64_t at) {
    return is_mx ? static_cast<float>(exponent(i, at * group)) : scale(i, 0);
  });
  rig.expect(q.codes, bytes_of(format, cols, code));
  const Matrix out = rig.put(DType::f32, rows, cols);
  dequantize(rig.stream, q, out);
  rig.expect(out,
             [&](int64_t i, int64_t j) { return code_value(format, code(i, j)) * scale(i, j); });
}

/// Two tokens of more than one band of rows. The factors are kA and kB, cut square.
void check_flat_quant(Rig& rig, DType dtype, QuantFormat format, int64_t m, int64_t n) {
  constexpr int64_t kTokens = 2;
  rig.begin(name_of(dtype), " flat_quant to ", name_of(format));
  // No sum of the inner product passes 256, so rounding it changes nothing.
  const auto x_at = [](int64_t row, int64_t k) { return k % 5 == 4 || k >= 20 ? 0 : a_at(row, k); };
  const Product inner(n, x_at);
  std::vector<Product> tokens;
  for (int64_t token = 0; token < kTokens; ++token) {
    tokens.emplace_back(m, kA, [&](int64_t k, int64_t j) { return inner(token * m + k, j); });
  }
  const Matrix x = rig.put(dtype, kTokens * m, n, x_at);
  expect_codes(
      rig, format, kTokens, m * n,
      [&](int64_t token, int64_t at) { return tokens[static_cast<size_t>(token)](at / n, at % n); },
      [&](const Quantized& out) {
        flat_quant(rig.stream, {x.block(0, 0, m, n), {{kTokens, m * x.row_stride}}},
                   rig.put(dtype, m, m, kA), rig.put(dtype, n, n, kB), out);
      });
}

void check_quantize(Rig& rig) {
  const auto values = [](int64_t i, int64_t j) { return a_at(i, j) * 8 + b_at(j, i); };
  for (const QuantFormat format : {QuantFormat::int4, QuantFormat::int8, QuantFormat::mxfp4}) {
    rig.begin("quantize to ", name_of(format));
    expect_codes(rig, format, 3, 301, values, [&](const Quantized& out) {
      quantize(rig.stream, rig.put(DType::bf16, 3, 301, values), out);
    });
  }
  check_flat_quant(rig, DType::bf16, QuantFormat::int4, 35, 19);
  check_flat_quant(rig, DType::f16, QuantFormat::mxfp4, 35, 19);
}

/// Rows of `values` in a format, each scaled by 1 or 2 as a whole or block by block.
struct QuantOperand {
  QuantFormat format;
  int64_t period;
  Values values;

  [[nodiscard]] float scale(int64_t row, int64_t k) const {
    const int64_t block = has_group_scales(format) ? k / kMxBlock : 0;
    return (row % period + block) % 3 == 0 ? 2 : 1;
  }

  [[nodiscard]] float at(int64_t row, int64_t k) const { return values(row, k) * scale(row, k); }

  /// Returns the rows on the device, and sets `packed` to a packed copy there.
  Quantized put(Rig& rig, int64_t rows, int64_t cols, PackedQuantizedView* packed = nullptr) const {
    // MXFP4 holds half of each value, so that the codes of 0.5 and 1.5 occur too.
    const bool is_mx = has_group_scales(format);
    const auto code = [&](int64_t i, int64_t k) {
      return is_mx ? mx_code(values(i, k), kE8m0One + 1)
                   : static_cast<uint32_t>(static_cast<int32_t>(values(i, k)));
    };
    const auto codes = bytes_of(format, cols, code);
    const auto scales = [&](int64_t i, int64_t block) {
      return (is_mx ? float{kE8m0One} : 0) + scale(i, block * kMxBlock);
    };
    const Quantized q{format, cols,
                      rig.put(code_dtype(format), rows, code_cols(format, cols), codes),
                      rig.put(scale_dtype(format), rows, scale_cols(format, cols), scales)};
    if (packed == nullptr) return q;
    const std::array images{Rig::image_of(q.codes, codes), Rig::image_of(q.scales, scales)};
    ConstQuantized on_host = q;
    on_host.codes.data = images[0].data();
    on_host.scales.data = images[1].data();
    const PackedQuantized copy(on_host);
    *packed = {format, rows, cols,
               rig.put(copy.view().codes, packed_code_bytes(format, rows, cols)),
               rig.put(copy.view().scales, packed_scale_bytes(format, rows, cols))};
    return q;
  }
};

/// Every warp of the general kernels' largest tile has work.
void check_quant_kernels(Rig& rig, FormatPair formats, int64_t k, bool of_hopper) {
  constexpr int64_t kM = 67;
  const int64_t n = of_hopper ? 136 : 101;
  const auto w_at = [](int64_t row, int64_t at) { return b_at(at, row); };
  const QuantOperand x{formats.x, kRowPeriod, kA};
  const QuantOperand w{formats.w, kColPeriod, w_at};
  const Problem problem{.m = 1,
                        .k = k,
                        .n = 1,
                        .op = Operator::quant_matmul,
                        .a_format = x.format,
                        .b_format = w.format};
  rig.begin("quant_matmul of ", name_of(x.format), " x ", name_of(w.format), " with k = ", k);
  const Product product(
      k, [&](int64_t i, int64_t at) { return x.at(i, at); },
      [&](int64_t at, int64_t j) { return w.at(j, at); });
  PackedQuantizedView packed;
  const Quantized tokens = x.put(rig, kM, k);
  const Quantized plain = w.put(rig, n, k, &packed);
  for (const Plan& plan : quant_candidate_plans(rig.gpu, problem, of_hopper)) {
    if ((plan.kernel == Kernel::hopper) != of_hopper) continue;
    // Only f32 shows every bit of a sum, but the Hopper kernel stores 16 bits in a way of its own.
    const std::array outs{rig.put(DType::f32, kM, n),
                          rig.put(of_hopper ? DType::bf16 : DType::f32, kM, n)};
    quant_matmul(rig.stream, tokens, plain, outs[0], {.plan = plan});
    quant_matmul(rig.stream, tokens, packed, outs[1], {.plan = plan});
    for (const Matrix& out : outs) rig.expect(out, product);
  }
}

/// One depth is read in chunks, the other byte by byte.
void check_quant_matmul(Rig& rig) {
  for (const FormatPair formats : kQuantKernelFormats) {
    for (const int64_t k : {672, 45}) check_quant_kernels(rig, formats, k, false);
  }
}

void check_hopper(Rig& rig) {
  int index = 0;
  Plan plan{.kernel = Kernel::hopper};
  for (const HopperTile& tile : kHopperTiles) {
    plan.tile_m = tile.rows;
    plan.tile_n = tile.cols;
    // The types take turns at the layouts of `b`. Bit 1 stays clear, since `a` must be row-major.
    check_tile(rig, plan, DType::bf16, 4 * index + index % 2);
    check_tile(rig, plan, DType::f16, 4 * index + 1 - index % 2);
    ++index;
  }
  check_batch(rig, plan);
  for (const QuantFormat x : {QuantFormat::int4, QuantFormat::int8})
    check_quant_kernels(rig, {x, QuantFormat::int4}, 672, true);
  check_flat_quant(rig, DType::bf16, QuantFormat::int4, 35, 24);
  check_flat_quant(rig, DType::f16, QuantFormat::int8, 67, 72);
}

}  // namespace

std::optional<std::string> first_wrong_answer(const Device& device, Family family) {
  constexpr std::array kChecks{check_matmul, check_dot, check_quantize, check_quant_matmul,
                               check_hopper};
  std::optional<std::string> fault;
  device.aside([&](const Device& aside, std::byte* memory) {
    Rig rig(aside, memory);
    kChecks.at(static_cast<size_t>(family))(rig);
    fault = rig.fault;
  });
  return fault;
}

bool computes_known_answers(const Stream& stream) { return stream.allocate == Rig::allocate; }

}  // namespace slantile::cuda
