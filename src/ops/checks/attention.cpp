#include "ops/checks/attention.hpp"

#include <array>
#include <cmath>

#include "ops/checks/aliasing.hpp"
#include "ops/checks/lengths.hpp"
#include "ops/checks/views.hpp"

namespace slantile::ops {
namespace {

using Sizes = std::array<int64_t, 4>;

std::string text_of(const Sizes& sizes) {
  return concat("[", sizes[0], ", ", sizes[1], ", ", sizes[2], ", ", sizes[3], "]");
}

template <class Byte>
Sizes sizes_of(std::string_view name, const BasicBatch<Byte>& batch) {
  if (!batch.is_strided() || batch.axes().size() != 2) {
    fail_value(name,
               " is not a strided batch with two axes; expected [batch, heads, tokens, size]");
  }
  if (batch.first().blocked != Blocked::none) {
    fail_value(name, " is in a blocked layout; expected plain matrices");
  }
  return {batch.axes()[0].size, batch.axes()[1].size, batch.first().rows, batch.first().cols};
}

void check_shapes(const Sizes& q, const Sizes& k, const Sizes& v, const Sizes& out) {
  if (k[0] != q[0] || k[3] != q[3]) {
    fail_value("q is ", text_of(q), " and k is ", text_of(k), "; expected k to be [", q[0],
               ", heads, keys, ", q[3], "]");
  }
  if (k[1] == 0 ? q[1] != 0 : q[1] % k[1] != 0) {
    fail_value("q has ", q[1], " heads and k has ", k[1], "; expected q to have a multiple of k's");
  }
  if (v[0] != k[0] || v[1] != k[1] || v[2] != k[2]) {
    fail_value("k is ", text_of(k), " and v is ", text_of(v), "; expected v to be [", k[0], ", ",
               k[1], ", ", k[2], ", size]");
  }
  if (const Sizes expected{q[0], q[1], q[2], v[3]}; out != expected) {
    fail_value("out is ", text_of(out), "; expected ", text_of(expected));
  }
  for (const auto& [name, size] : {std::pair{"q", q[3]}, {"v", v[3]}}) {
    if (size > kLargestHead) {
      fail_value(name, " has heads of ", size, " values; expected at most ", kLargestHead);
    }
  }
}

void check_options(const AttentionOptions& options) {
  if (options.window && *options.window < 1) {
    fail_value("window is ", *options.window, "; expected at least 1");
  }
  if (options.window && !options.causal) {
    fail_value("window is given without causal; expected both, or a mask for a two-sided window");
  }
  if (options.scale && !std::isfinite(*options.scale)) {
    fail_value("scale is ", *options.scale, "; expected a finite number");
  }
  if (options.softcap && !(std::isnormal(*options.softcap) && *options.softcap > 0)) {
    fail_value("softcap is ", *options.softcap, "; expected a positive, finite number");
  }
}

/// `pairs` is [B, Hq, Tq, Tk].
void check_mask_shape(const ConstBatch& mask, const Sizes& pairs) {
  if (pairs[3] > kMostMaskedKeys) {
    fail_value("k has ", pairs[3], " keys; expected at most ", kMostMaskedKeys, " with a mask");
  }
  check_views("mask", mask);
  const ConstMatrix& first = mask.first();
  if (mask.axes().empty() && first.blocked == Blocked::none) {
    if (first.rows == pairs[0] && first.cols == pairs[3]) return;
    fail_value("mask is ", shape_of(first), "; expected [", pairs[0], ", ", pairs[3],
               "], with a value for each key, or four axes");
  }
  const Sizes sizes = sizes_of("mask", mask);
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 1 || sizes[axis] == pairs[axis]) continue;
    fail_value("mask is ", text_of(sizes), "; expected it to broadcast to ", text_of(pairs));
  }
}

/// Reads each value once, however often a stride of 0 repeats it.
void check_mask_values(const ConstBatch& mask) {
  const auto distinct = [](int64_t size, int64_t stride) {
    return stride == 0 ? smaller(size, 1) : size;
  };
  ConstMatrix first = mask.first();
  if (first.empty() || first.dtype == DType::boolean || first.dtype == DType::u8) return;
  first.rows = distinct(first.rows, first.row_stride);
  first.cols = distinct(first.cols, first.col_stride);
  std::vector<BatchAxis> axes;
  for (const BatchAxis& axis : mask.axes()) {
    axes.push_back({distinct(axis.size, axis.stride), axis.stride});
  }
  const ConstBatch values(first, std::move(axes));
  for (int64_t entry = 0; entry < values.size(); ++entry) {
    for (int64_t row = 0; row < first.rows; ++row) {
      for_each_masked_run(values[entry], row, [](Range /*run*/) {});
    }
  }
}

}  // namespace

void check_attention(const ConstBatch& q, const ConstBatch& k, const ConstBatch& v,
                     const Batch& out, const AttentionOptions& options) {
  check_input("q", q);
  check_input("k", k);
  check_input("v", v);
  check_output("out", out);
  const DType q_type = q.first().dtype;
  const DType k_type = k.first().dtype;
  if (v.first().dtype != k_type || (q_type != k_type && q_type != DType::f32)) {
    fail_type("q, k and v are ", name_of(q_type), ", ", name_of(k_type), " and ",
              name_of(v.first().dtype), "; expected one type, or float32 for q alone");
  }
  const Sizes queries = sizes_of("q", q);
  const Sizes keys = sizes_of("k", k);
  check_shapes(queries, keys, sizes_of("v", v), sizes_of("out", out));
  check_options(options);
  check_no_aliasing(out, {{"q", q}, {"k", k}, {"v", v}});
  if (!options.mask) return;
  check_mask_shape(*options.mask, {queries[0], queries[1], queries[2], keys[2]});
  check_no_aliasing(out, {{"mask", *options.mask}});
  check_mask_values(*options.mask);
}

}  // namespace slantile::ops
