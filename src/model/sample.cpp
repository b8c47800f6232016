#include <algorithm>
#include <cmath>
#include <vector>

#include "base/per_thread.hpp"
#include "cpu/context.hpp"
#include "format/floats.hpp"
#include "ops/checks/views.hpp"
#include "runtime/float_mode.hpp"
#include "slantile/decoder.hpp"

namespace slantile {
namespace {

struct Candidate {
  float probability;
  int32_t token;
};

bool is_likelier(Candidate x, Candidate y) {
  return x.probability > y.probability || (x.probability == y.probability && x.token < y.token);
}

/// SplitMix64's output function.
uint64_t mixed(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

/// A number in [0, 1) that follows from the seed and the position alone.
double uniform(uint64_t seed, int64_t position) {
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  const uint64_t bits = mixed(mixed(seed) + kGoldenRatio * (static_cast<uint64_t>(position) + 1));
  return static_cast<double>(bits >> 11) * 0x1p-53;
}

void check_options(const ConstVector& logits, const SampleOptions& options) {
  ops::check_view("logits", logits);
  if (logits.dtype != DType::f32)
    fail_type("logits is ", name_of(logits.dtype), "; expected float32");
  if (logits.size < 1 || logits.size > INT32_MAX) {
    fail_value("logits has ", logits.size, " elements; expected 1 to 2^31 - 1");
  }
  if (!(options.temperature >= 0 && std::isfinite(options.temperature))) {
    fail_value("temperature is ", options.temperature, "; expected 0 or more");
  }
  if (options.top_k < 0) fail_value("top_k is ", options.top_k, "; expected 0 or more");
  if (!(options.top_p > 0 && options.top_p <= 1)) {
    fail_value("top_p is ", options.top_p, "; expected more than 0 and at most 1");
  }
}

/// The first of the largest logits. Both loops have forms that the compiler vectorises.
int64_t likeliest(const std::vector<float>& logits) {
  // As integers in this form, floats keep their order, with NaN beyond both infinities.
  const auto rank_of = [](float value) {
    const auto bits = static_cast<int32_t>(bits_of(value));
    return ((bits & INT32_MAX) ^ (bits >> 31)) - (bits >> 31);
  };
  int32_t least = INT32_MAX;
  int32_t most = INT32_MIN;
  for (const float logit : logits) {
    least = std::min(least, rank_of(logit));
    most = std::max(most, rank_of(logit));
  }
  if (least < rank_of(-INFINITY) || most >= rank_of(INFINITY) || most == rank_of(-INFINITY)) {
    fail_value("the logits hold NaN or Inf, or no finite value");
  }
  return std::ranges::find(logits, most, rank_of) - logits.begin();
}

double total_of(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& each : candidates) total += each.probability;
  return total;
}

/// Keeps the fewest of the likeliest whose probabilities reach `share` of all theirs.
void keep_share(std::vector<Candidate>& candidates, double share) {
  const double total = total_of(candidates);
  // Tokens below this together hold less than the share that is dropped, so they need no sorting.
  const double least = (1 - share) * total / static_cast<double>(candidates.size()) / 2;
  std::erase_if(candidates, [&](Candidate each) { return each.probability < least; });
  std::ranges::sort(candidates, is_likelier);
  size_t kept = 0;
  for (double sum = 0; sum < share * total && kept < candidates.size(); ++kept) {
    sum += candidates[kept].probability;
  }
  candidates.resize(std::max<size_t>(kept, 1));
}

/// The caller has put this thread in the default floating-point mode.
[[gnu::noinline]] int64_t draw(const cpu::Isa& isa, const ConstVector& logits, int64_t position,
                               const SampleOptions& options) {
  auto& [values, candidates] = per_thread<std::pair<std::vector<float>, std::vector<Candidate>>>();
  values.resize(static_cast<size_t>(logits.size));
  const Matrix row = Matrix::row_major(values.data(), DType::f32, 1, logits.size);
  isa.rowwise->activate(Activation::none, ops::as_row(logits), nullptr, row);
  const int64_t best = likeliest(values);
  if (options.temperature == 0) return best;

  // The largest is taken away first, so that no small temperature can overflow a quotient.
  const double largest = values[static_cast<size_t>(best)];
  for (float& value : values) value = static_cast<float>((value - largest) / options.temperature);
  isa.rowwise->softmax(row, row);
  candidates.clear();
  for (size_t token = 0; token < values.size(); ++token) {
    if (values[token] > 0) candidates.push_back({values[token], static_cast<int32_t>(token)});
  }
  if (options.top_k > 0 && options.top_k < std::ssize(candidates)) {
    std::ranges::partial_sort(candidates, candidates.begin() + options.top_k, is_likelier);
    candidates.resize(static_cast<size_t>(options.top_k));
  }
  if (options.top_p < 1) keep_share(candidates, options.top_p);

  double left = uniform(options.seed, position) * total_of(candidates);
  for (const Candidate& each : candidates) {
    left -= each.probability;
    if (left < 0) return each.token;
  }
  return best;
}

}  // namespace

int64_t sample(const ConstVector& logits, int64_t position, const SampleOptions& options) {
  check_options(logits, options);
  const cpu::Isa& isa = cpu::active_isa();
  const cpu::DefaultFloatMode mode;
  return reporting_bad_alloc([&] { return draw(isa, logits, position, options); });
}

}  // namespace slantile
