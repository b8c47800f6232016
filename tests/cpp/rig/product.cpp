#include "rig/product.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/context.hpp"
#include "rig/cases.hpp"
#include "slantile/matmul.hpp"
#include "slantile/runtime.hpp"

namespace slantile::rig {
namespace {

testing::Message describe(const MatmulCase& p) {
  testing::Message text;
  text << p.m << " x " << p.k << " x " << p.n << ", a " << name_of(p.a_type) << ' '
       << to_string(p.a_storage) << ", b " << name_of(p.b_type) << ' ' << to_string(p.b_storage)
       << ", out " << name_of(p.out_type) << ' ' << to_string(p.out_storage) << ", flush at the "
       << (p.flush == Flush::front ? "front" : "back") << ", alpha " << p.alpha << ", beta "
       << p.beta << ", " << p.threads << " threads";
  if (p.bias_type) text << ", bias " << name_of(*p.bias_type) << ' ' << to_string(p.bias_storage);
  if (p.plan) text << ", plan " << to_string(*p.plan);
  return text;
}

}  // namespace

MatmulData random_data(const MatmulCase& p) {
  Random random(static_cast<uint64_t>((p.m * 4099 + p.k) * 4099 + p.n));
  const auto values = [&](bool is_read, DType dtype, int64_t rows, int64_t cols) {
    return is_read ? random_values(random, dtype, rows, cols) : Values(rows, cols, kNaN);
  };
  return {values(p.alpha != 0, p.a_type, p.m, p.k), values(p.alpha != 0, p.b_type, p.k, p.n),
          values(true, p.bias_type.value_or(DType::f32), 1, p.n),
          values(p.beta != 0, p.out_type, p.m, p.n)};
}

testing::AssertionResult matmul_is_exact(const MatmulCase& p, const MatmulData& data) {
  const Input a(data.a, p.a_type, p.a_storage, p.flush);
  const Input b(data.b, p.b_type, p.b_storage, p.flush);
  MatmulOptions options{.alpha = p.alpha, .beta = p.beta, .plan = p.plan};
  Epilogue epilogue{.out_type = p.out_type,
                    .alpha = p.alpha,
                    .beta = p.beta,
                    .out = data.out,
                    .a_type = p.a_type};
  std::optional<Input> bias;
  if (p.bias_type) {
    options.bias = bias.emplace(data.bias, *p.bias_type, p.bias_storage, p.flush).vector();
    epilogue.bias = bias->values();
  }
  const Values expected = reference_matmul(a.values(), b.values(), epilogue);
  set_num_threads(p.threads);
  for (const std::string& isa : isas()) {
    set_isa(isa);
    const Output out(data.out, p.out_type, p.out_storage, p.flush);
    if (p.poison_scratch) poison_scratch();
    matmul(a, b, out, options);
    testing::AssertionResult result = out.holds(expected);
    if (!result) return result << "\n  on " << isa << ": " << describe(p);
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult matmul_is_exact(const MatmulCase& product) {
  return matmul_is_exact(product, random_data(product));
}

int64_t random_size(Random& random, int64_t most) {
  if (random.one_in(3)) return random.between(0, std::min<int64_t>(most, 17));
  if (random.one_in(2)) return random.between(0, most);
  const int64_t unit = random.pick({6, 16, 32, 256});
  const int64_t size = random.between(0, most) / unit * unit;
  return std::clamp<int64_t>(size + random.between(-1, 1), std::min<int64_t>(most, 1), most);
}

Plan random_plan(Random& random) {
  return {.kernel = random.pick(kKernels),
          .tile_m = random.between(1, random.pick({4, 14, 100})),
          .tile_n = 16 * random.between(1, random.pick({3, 20})),
          .block_m = random.between(1, random.pick({14, 100})),
          .block_n = 16 * random.between(1, 9),
          .block_k = 256 * random.between(1, 3),
          .order = random.pick({TileOrder::row, TileOrder::panel, TileOrder::diagonal}),
          .group = random.between(1, 9),
          .threads = random.between(1, 6)};
}

MatmulCase random_matmul_case(Random& random, int64_t most_m, int64_t most_k, int64_t most_n) {
  // The layouts with fast paths get half of the cases.
  const auto storage = [&](const auto& all) {
    return random.one_in(2) ? random.pick({Storage::row, Storage::col}) : random.pick(all);
  };
  MatmulCase p{.m = random_size(random, most_m),
               .k = random_size(random, most_k),
               .n = random_size(random, most_n),
               .a_type = random.pick(kFloatTypes)};
  p.b_type = p.a_type == DType::f32 ? random.pick(kFloatTypes) : p.a_type;
  p.out_type = random.pick(kFloatTypes);
  p.a_storage = storage(kInputStorages);
  p.b_storage = storage(kInputStorages);
  p.out_storage = storage(kOutputStorages);
  p.flush = random.pick({Flush::front, Flush::back});
  if (random.one_in(2)) p.bias_type = random.pick(kFloatTypes);
  p.bias_storage = random.pick(
      {Storage::row, Storage::unaligned_row, Storage::reversed, Storage::odd, Storage::same_cols});
  if (random.one_in(2)) p.alpha = random.pick({-1.0F, 0.3F, 2.5F, 1e-3F, 0.0F});
  if (random.one_in(2)) p.beta = random.pick({1.0F, -0.7F});
  if (random.one_in(2)) p.plan = random_plan(random);
  p.threads = random.between(1, 6);
  return p;
}

void poison_scratch() {
  constexpr int64_t kBytes = 8 << 20;
  std::memset(cpu::default_context().arena.take(1, kBytes).of(0), static_cast<int>(kPoison),
              kBytes);
}

Plan plan_with(Kernel kernel) {
  return {.kernel = kernel,
          .tile_m = kernel == Kernel::stream ? 4 : 96,
          .tile_n = 256,
          .block_m = 48,
          .block_n = 128,
          .block_k = 512,
          .threads = 2};
}

}  // namespace slantile::rig
