#include "slantile/attention.hpp"

#include "capi/arguments.hpp"
#include "capi/status.hpp"

using namespace slantile;
using namespace slantile::capi;

namespace {

template <class View>
View heads_of(std::string_view name, const slantile_heads& heads) {
  return {matrix_of(name, heads.first),
          {{heads.batch, heads.batch_stride}, {heads.heads, heads.head_stride}}};
}

AttentionOptions options_of(const slantile_attention_options& from) {
  AttentionOptions options{.causal = from.causal != 0};
  if (from.key_mask != nullptr && from.mask != nullptr) {
    fail_value("options has both key_mask and mask; expected at most one");
  }
  if (from.key_mask != nullptr) options.mask = matrix_of("key_mask", *from.key_mask);
  if (from.mask != nullptr) options.mask = heads_of<ConstBatch>("mask", *from.mask);
  if (from.window != 0) options.window = from.window;
  if (from.scale != nullptr) options.scale = *from.scale;
  if (from.softcap != 0) options.softcap = from.softcap;
  return options;
}

}  // namespace

slantile_status slantile_attention(slantile_heads q, slantile_heads k, slantile_heads v,
                                   slantile_heads out, const slantile_attention_options* options) {
  return guarded([&] {
    attention(heads_of<ConstBatch>("q", q), heads_of<ConstBatch>("k", k),
              heads_of<ConstBatch>("v", v), heads_of<Batch>("out", out),
              options != nullptr ? options_of(*options) : AttentionOptions{});
  });
}
