#include "ops/checks/quant.hpp"

#include <algorithm>
#include <string>
#include <vector>

#include "base/math.hpp"
#include "format/floats.hpp"
#include "ops/checks/aliasing.hpp"
#include "ops/checks/views.hpp"

namespace slantile::ops {
namespace {

constexpr auto format_at(size_t index) { return static_cast<QuantFormat>(index); }

// Codes have 4 to 8 bits, a codebook has 16 entries, and a group is that of the packed layout.
static_assert(std::ranges::all_of(kFormats, [](const FormatTraits& format) {
  return format.bits >= 4 && format.bits <= (format.codebook[1] != 0 ? 4 : 8) &&
         (format.group == 0 || format.group == kMxBlock);
}));

/// Joins alternatives for an error message: "a, b or c".
std::string one_of(const std::vector<std::string>& items) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    text += (i == 0 ? "" : i + 1 == items.size() ? " or " : ", ") + items[i];
  }
  return text;
}

void check_format(std::string_view name, QuantFormat format) {
  if (static_cast<size_t>(format) >= kFormatCount) {
    fail_value("the format of ", name, " is not a QuantFormat");
  }
}

void check_weight_format(QuantFormat format) {
  check_format("wq", format);
  if (traits_of(format).for_weights) return;
  std::vector<std::string> known;
  for (const FormatTraits& each : kFormats) {
    if (each.for_weights) known.emplace_back(each.name);
  }
  fail_value("wq is ", name_of(format), "; expected weights in ", one_of(known));
}

void check_plain(std::string_view name, const ConstMatrix& view) {
  check_view(name, view);
  if (view.blocked != Blocked::none) {
    fail_value(name, " is in a blocked layout; expected a plain matrix");
  }
}

void check_shape(std::string_view name, const ConstMatrix& view, int64_t rows, int64_t cols) {
  if (view.rows != rows || view.cols != cols) {
    fail_value(name, " is ", shape_of(view), "; expected [", rows, ", ", cols, "]");
  }
}

/// The names of a quantised argument and of its arrays.
struct Names {
  std::string_view whole;
  std::string_view codes;
  std::string_view scales;
};
constexpr Names kOut{"out", "out.codes", "out.scales"};
constexpr Names kInput{"q", "q.codes", "q.scales"};
constexpr Names kActivations{"xq", "xq.codes", "xq.scales"};
constexpr Names kWeights{"wq", "wq.codes", "wq.scales"};

void check_quantized(const Names& names, const ConstQuantized& q) {
  check_format(names.whole, q.format);
  check_size(names.whole, q.cols);
  const auto check = [&](std::string_view name, const ConstMatrix& view, DType dtype,
                         int64_t cols) {
    if (view.dtype != dtype) {
      fail_type(name, " is ", name_of(view.dtype), "; expected ", name_of(dtype), " for ",
                name_of(q.format));
    }
    check_plain(name, view);
    check_shape(name, view, q.rows(), cols);
  };
  check(names.codes, q.codes, code_dtype(q.format), code_cols(q.format, q.cols));
  check(names.scales, q.scales, scale_dtype(q.format), scale_cols(q.format, q.cols));
}

void check_quantized_output(const Quantized& out, int64_t rows, int64_t cols,
                            std::initializer_list<NamedInput> inputs) {
  check_quantized(kOut, out);
  if (out.rows() != rows || out.cols != cols) {
    fail_value("out is [", out.rows(), ", ", out.cols, "]; expected [", rows, ", ", cols, "]");
  }
  check_no_aliasing(out.codes, inputs);
  check_no_aliasing(out.scales, inputs);
  check_no_aliasing(out.codes, {{"its own scales", ConstMatrix(out.scales)}});
}

void check_options(QuantFormat format, float clip_ratio, float dst_max) {
  // Comparing bits lets a denormal pass whatever the caller's floating-point mode.
  if (bits_of(clip_ratio) == 0 || bits_of(clip_ratio) > bits_of(1.0F)) {
    fail_value("clip_ratio is ", clip_ratio, "; expected more than 0 and at most 1");
  }
  if (!is_zero(dst_max) && !(dst_max >= 6 && dst_max <= 12)) {
    fail_value("dst_max is ", dst_max, "; expected 0, or 6 to 12");
  }
  if (has_group_scales(format) && clip_ratio != 1) {
    fail_value("clip_ratio is ", clip_ratio, "; expected 1 with ", name_of(format),
               ", which takes dst_max");
  }
  if (!has_group_scales(format) && !is_zero(dst_max)) {
    fail_value("dst_max is ", dst_max, "; expected 0 with ", name_of(format),
               ", which takes clip_ratio");
  }
}

void check_factor(std::string_view name, const ConstMatrix& factor, const ConstMatrix& token,
                  int64_t size) {
  check_plain(name, factor);
  if (factor.dtype != token.dtype) {
    fail_type(name, " is ", name_of(factor.dtype), "; expected ", name_of(token.dtype),
              ", as x is");
  }
  if (factor.rows != size || factor.cols != size) {
    fail_value(name, " is ", shape_of(factor), "; expected [", size, ", ", size,
               "], since a token of x is ", shape_of(token));
  }
}

template <class View>
View checked_bytes(std::string_view name, typename View::Data data, int64_t count) {
  const View bytes = View::row_major(data, DType::u8, 1, count);
  check_view(name, bytes);
  return bytes;
}

/// Checks the views of `q`, and that `out` lies apart from them.
void check_apart(const Names& names, const ConstQuantized& q, const Matrix& out) {
  check_quantized(names, q);
  check_no_aliasing(out, {{names.codes, q.codes}, {names.scales, q.scales}});
}

void check_apart(const Names& names, const PackedQuantizedView& q, const Matrix& out) {
  const int64_t code_bytes = packed_code_bytes(q.format, q.rows, q.cols);
  const int64_t scale_bytes = packed_scale_bytes(q.format, q.rows, q.cols);
  check_no_aliasing(
      out, {{names.codes, checked_bytes<ConstMatrix>(names.codes, q.codes, code_bytes)},
            {names.scales, checked_bytes<ConstMatrix>(names.scales, q.scales, scale_bytes)}});
}

int64_t rows_of(const ConstQuantized& q) { return q.rows(); }
int64_t rows_of(const PackedQuantizedView& q) { return q.rows; }

template <class Rows>
void check_decoding(const Rows& q, const Matrix& out, const std::optional<ConstVector>& rows) {
  check_format(kInput.whole, q.format);
  if (out.dtype != DType::f32) fail_type("out is ", name_of(out.dtype), "; expected float32");
  check_output("out", out);
  check_apart(kInput, q, out);
  check_shape("out", out, rows ? rows->size : rows_of(q), q.cols);
}

/// Checks all of a product of `rows` rows but the memory of `w`.
template <class Weights>
void check_product(const ConstQuantized& x, const Weights& w, int64_t rows, const Matrix& out) {
  check_weight_format(w.format);
  check_output("out", out);
  check_apart(kActivations, x, out);
  check_format_pair("xq", x.format, "wq", w.format);
  if (x.cols != w.cols) {
    fail_value("xq is [", x.rows(), ", ", x.cols, "] and wq is [", rows_of(w), ", ", w.cols,
               "]; expected wq to have ", x.cols, " columns");
  }
  check_exact_depth("xq", x.cols, x.format, w.format);
  check_shape("out", out, rows, rows_of(w));
}

template <class Weights>
void check_dense_product(const ConstQuantized& x, const Weights& w, const Matrix& out,
                         const QuantMatmulOptions& options) {
  check_product(x, w, x.rows(), out);
  check_apart(kWeights, w, out);
  if (!options.bias) return;
  check_bias(*options.bias, out.cols);
  check_no_aliasing(out, {{"bias", as_row(*options.bias)}});
}

}  // namespace

void check_format_pair(std::string_view x_name, QuantFormat x, std::string_view w_name,
                       QuantFormat w) {
  check_format(x_name, x);
  check_format(w_name, w);
  if (can_multiply(x, w)) return;
  std::vector<std::string> known;
  for (size_t i = 0; i < kFormatCount; ++i) {
    for (size_t j = 0; j < kFormatCount; ++j) {
      if (!can_multiply(format_at(i), format_at(j))) continue;
      known.push_back(concat(kFormats[i].name, " x ", kFormats[j].name));
    }
  }
  fail_value(x_name, " is ", name_of(x), " and ", w_name, " is ", name_of(w), "; expected ",
             one_of(known));
}

void check_exact_depth(std::string_view x_name, int64_t cols, QuantFormat x, QuantFormat w) {
  if (cols > longest_quant_row(x, w)) {
    fail_value(x_name, " has ", cols, " columns; expected at most ", longest_quant_row(x, w),
               " with ", name_of(x), ", so that every sum is exact");
  }
}

void check_quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options) {
  check_operand_type("x", x.dtype);
  check_plain("x", x);
  check_quantized_output(out, x.rows, x.cols, {{"x", x}});
  check_options(out.format, options.clip_ratio, options.dst_max);
}

void check_dequantize(const ConstQuantized& q, const Matrix& out,
                      const std::optional<ConstVector>& rows) {
  check_decoding(q, out, rows);
}

void check_dequantize(const PackedQuantizedView& q, const Matrix& out,
                      const std::optional<ConstVector>& rows) {
  check_decoding(q, out, rows);
}

void check_flat_problem(const FlatProblem& problem) {
  check_size("tokens", problem.tokens);
  if (smaller(problem.m, problem.n) < 1 || problem.m > kLargestFactor ||
      problem.n > kLargestFactor) {
    fail_value("a token of x is [", problem.m, ", ", problem.n, "]; expected factors from 1 to ",
               kLargestFactor);
  }
  if (problem.strategy > FlatStrategy::split) fail_value("strategy is not a FlatStrategy");
  if (problem.strategy == FlatStrategy::scalar && problem.m != 1) {
    fail_value("strategy is scalar and p1 is [", problem.m, ", ", problem.m, "]; expected [1, 1]");
  }
}

FlatProblem check_flat_quant(const ConstBatch& x, const ConstMatrix& p1, const ConstMatrix& p2,
                             const Quantized& out, const FlatQuantOptions& options) {
  check_input("x", x);
  const ConstMatrix& token = x.first();
  for (int64_t index = 0; index < (x.is_strided() ? 1 : x.size()); ++index) {
    const ConstMatrix entry = index == 0 ? token : x[index];
    if (entry.blocked != Blocked::none) check_plain("x", entry);
    check_shape("a token of x", entry, token.rows, token.cols);
  }
  const FlatProblem problem{x.size(), token.rows, token.cols, !skips_p2(p2), options.strategy};
  check_flat_problem(problem);
  check_factor("p1", p1, token, problem.m);
  if (problem.has_p2) check_factor("p2", p2, token, problem.n);
  check_quantized_output(out, problem.tokens, problem.m * problem.n,
                         {{"x", x}, {"p1", p1}, {"p2", p2}});
  check_options(out.format, options.clip_ratio, options.dst_max);
  return problem;
}

void check_weights(const ConstQuantized& w) {
  check_weight_format(w.format);
  check_quantized(kWeights, w);
}

void check_pack_into(const ConstQuantized& w, void* codes, void* scales) {
  check_weights(w);
  const auto to_codes =
      checked_bytes<Matrix>(kOut.codes, codes, packed_code_bytes(w.format, w.rows(), w.cols));
  const auto to_scales =
      checked_bytes<Matrix>(kOut.scales, scales, packed_scale_bytes(w.format, w.rows(), w.cols));
  check_no_aliasing(to_scales, {{kWeights.codes, w.codes}, {kWeights.scales, w.scales}});
  check_no_aliasing(to_codes, {{kWeights.codes, w.codes},
                               {kWeights.scales, w.scales},
                               {"its own scales", ConstMatrix(to_scales)}});
}

void check_quant_matmul(const ConstQuantized& x, const ConstQuantized& w, const Matrix& out,
                        const QuantMatmulOptions& options) {
  check_dense_product(x, w, out, options);
}

void check_quant_matmul(const ConstQuantized& x, const PackedQuantizedView& w, const Matrix& out,
                        const QuantMatmulOptions& options) {
  check_dense_product(x, w, out, options);
}

template <class Weights>
void check_grouped_quant_matmul(const ConstQuantized& x, std::span<const Weights> w, int64_t rows,
                                const Matrix& out) {
  if (w.empty()) fail_value("wq is an empty list; expected the weights of at least one group");
  const Weights& first = w.front();
  check_product(x, first, rows, out);
  for (const Weights& each : w) {
    if (each.format == first.format && rows_of(each) == out.cols && each.cols == x.cols) continue;
    fail_value("wq[", &each - &first, "] is ", name_of(each.format), " [", rows_of(each), ", ",
               each.cols, "]; expected ", name_of(first.format), " [", out.cols, ", ", x.cols,
               "], as wq[0] is");
  }
}

template void check_grouped_quant_matmul(const ConstQuantized&, std::span<const ConstQuantized>,
                                         int64_t, const Matrix&);
template void check_grouped_quant_matmul(const ConstQuantized&,
                                         std::span<const PackedQuantizedView>, int64_t,
                                         const Matrix&);

void check_group_weights(const ConstQuantized& w, const Matrix& out) {
  check_apart(kWeights, w, out);
}
void check_group_weights(const PackedQuantizedView& w, const Matrix& out) {
  check_apart(kWeights, w, out);
}

}  // namespace slantile::ops

namespace slantile {

int64_t packed_code_bytes(QuantFormat format, int64_t rows, int64_t cols) {
  ops::check_size("wq", rows);
  ops::check_size("wq", cols);
  int64_t bytes = 0;
  if (__builtin_mul_overflow(round_up(rows, kBlockWidth),
                             round_up(cols, kMxBlock) / 8 * traits_of(format).bits, &bytes) ||
      bytes > ops::kLargestSize) {
    fail_value("wq is [", rows, ", ", cols, "], which takes more than 2^48 bytes");
  }
  return bytes;
}

int64_t packed_scale_bytes(QuantFormat format, int64_t rows, int64_t cols) {
  packed_code_bytes(format, rows,
                    cols);  // This refuses the sizes at which the product would overflow.
  return round_up(rows, kBlockWidth) * scale_cols(format, cols) * size_of(scale_dtype(format));
}

}  // namespace slantile
