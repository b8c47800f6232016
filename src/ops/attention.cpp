#include "slantile/attention.hpp"

#include <cmath>

#include "base/fail.hpp"
#include "cpu/attention/attention.hpp"
#include "cpu/context.hpp"
#include "ops/attention.hpp"
#include "ops/checks/attention.hpp"
#include "runtime/float_mode.hpp"

namespace slantile {
namespace {

/// The stride of an axis that may be broadcast.
int64_t stride_of(int64_t size, int64_t stride) { return size == 1 ? 0 : stride; }

template <class Byte>
cpu::BasicHeads<Byte> heads_of(const BasicBatch<Byte>& batch, int64_t sequence) {
  const auto stride = [&](size_t axis) {
    return stride_of(batch.axes()[axis].size, batch.axes()[axis].stride);
  };
  return {cpu::BasicHeads<Byte>{batch.first(), stride(0)}[sequence], stride(1)};
}

/// Either form of mask, as four axes with strides of 0 where they are broadcast.
cpu::ConstHeads mask_of(const ConstBatch& mask, int64_t sequence) {
  cpu::ConstHeads heads{mask.first()};
  if (mask.axes().empty()) {
    heads.first = heads.first.block(sequence, 0, 1, heads.first.cols);
  } else {
    heads = heads_of(mask, sequence);
  }
  heads.first.row_stride = stride_of(heads.first.rows, heads.first.row_stride);
  heads.first.col_stride = stride_of(heads.first.cols, heads.first.col_stride);
  return heads;
}

cpu::MaskKind kind_of(const std::optional<ConstBatch>& mask) {
  if (!mask) return cpu::MaskKind::none;
  const cpu::ConstHeads heads = mask_of(*mask, 0);
  if (heads.stride != 0) return cpu::MaskKind::by_head;
  return heads.first.row_stride != 0 ? cpu::MaskKind::by_query : cpu::MaskKind::by_key;
}

void checked_attention(const ConstBatch& q, const ConstBatch& k, const ConstBatch& v,
                       const Batch& out, const AttentionOptions& options) {
  ops::check_attention(q, k, v, out, options);
  const cpu::Context context = cpu::default_context();
  if (out.size() == 0 || out.first().empty()) return;
  const cpu::AttentionProblem problem{
      .sequences = q.axes()[0].size,
      .most_queries = q.first().rows,
      .most_keys = k.first().rows,
      .q_heads = q.axes()[1].size,
      .kv_heads = k.axes()[1].size,
      .qk_size = q.first().cols,
      .v_size = v.first().cols,
      .q_type = q.first().dtype,
      .kv_type = k.first().dtype,
      .mask = kind_of(options.mask),
      .causal = options.causal,
      .window = options.window.value_or(k.first().rows),
      .scale = options.scale ? *options.scale : ops::default_attention_scale(q.first().cols),
      .softcap = options.softcap.value_or(0)};
  cpu::attention(context, problem, [&](int64_t sequence) {
    return cpu::AttentionSequence{
        heads_of(q, sequence), heads_of(k, sequence), heads_of(v, sequence),
        heads_of(out, sequence),
        options.mask ? mask_of(*options.mask, sequence) : cpu::ConstHeads{}};
  });
}

}  // namespace

float ops::default_attention_scale(int64_t size) {
  const cpu::DefaultFloatMode mode;
  // The accesses to volatile keep the arithmetic between the two changes of mode.
  const volatile double wide = size > 0 ? static_cast<double>(size) : 1;
  const volatile auto scale = static_cast<float>(1 / std::sqrt(wide));
  return scale;
}

void attention(const ConstBatch& q, const ConstBatch& k, const ConstBatch& v, const Batch& out,
               const AttentionOptions& options) {
  reporting_bad_alloc([&] { checked_attention(q, k, v, out, options); });
}

}  // namespace slantile
