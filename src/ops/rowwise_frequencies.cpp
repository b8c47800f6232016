// The frequencies of rotary embeddings. Most scalings lengthen the context by `factor`: they divide
// the slow frequencies by it, and differ in how they treat the fast ones.
#include <algorithm>
#include <cmath>

#include "base/fail.hpp"
#include "cpu/simd/math_f64.hpp"
#include "runtime/float_mode.hpp"
#include "slantile/rowwise.hpp"

namespace slantile {
namespace {

namespace f64 = cpu::f64;

constexpr int64_t kWidestHead = int64_t{1} << 20;

/// The bounds keep every power of such a number within the range of f64::exp.
double positive(std::string_view name, double value) {
  if (value == 0) fail_value(name, " is missing or 0; this rope_type needs a positive number");
  if (!(value >= 1e-30 && value <= 1e30)) {
    fail_value(name, " is ", value, "; expected a number from 1e-30 to 1e30");
  }
  return value;
}

double longest_length(const RopeParameters& p) {
  return positive("max_position_embeddings", static_cast<double>(p.max_position_embeddings));
}

double original_length(const RopeParameters& p) {
  return positive("original_max_position_embeddings",
                  static_cast<double>(p.original_max_position_embeddings));
}

double factor_or_ratio(const RopeParameters& p) {
  if (p.factor == 0 && p.max_position_embeddings != 0) {
    return longest_length(p) / original_length(p);
  }
  return positive("factor", p.factor);
}

/// `frequency` where `slowed` is 0 or less, divided by `factor` where it is 1 or more, and a mix of
/// the two between.
double blend(double frequency, double factor, double slowed) {
  const double share = std::clamp(slowed, 0.0, 1.0);
  return frequency * (1 - share) + frequency / factor * share;
}

/// Dynamic NTK scaling raises theta once the sequence outgrows the model's context.
double dynamic_log_growth(const RopeParameters& p, double dim) {
  const double factor = positive("factor", p.factor);
  const double excess = static_cast<double>(p.seq_len) / longest_length(p) - 1;
  // A single pair has the frequency 1 at any theta.
  return excess <= 0 || dim <= 2 ? 0 : f64::log(1 + factor * excess) * dim / (dim - 2);
}

/// Llama 3 goes by how many turns a pair makes over the original context.
void scale_as_llama3(const RopeParameters& p, RopeFrequencies& result) {
  const double factor = positive("factor", p.factor);
  const double few = positive("low_freq_factor", p.low_freq_factor);
  const double many = positive("high_freq_factor", p.high_freq_factor);
  const double length = original_length(p);
  if (many < few) {
    fail_value("high_freq_factor is ", many, "; expected at least low_freq_factor, ", few);
  }
  for (double& frequency : result.frequencies) {
    const double turns = length * frequency / (2 * f64::kPi);
    frequency = blend(frequency, factor, turns >= many ? 0 : (many - turns) / (many - few));
  }
}

/// YaRN ramps from the pair that makes beta_fast turns to the one that makes beta_slow.
void scale_as_yarn(const RopeParameters& p, double dim, RopeFrequencies& result) {
  const double factor = factor_or_ratio(p);
  if (p.rope_theta <= 1) fail_value("rope_theta is ", p.rope_theta, "; yarn needs more than 1");
  const auto pair_making = [&](double turns) {
    return dim * f64::log(original_length(p) / (2 * f64::kPi * turns)) /
           (2 * f64::log(p.rope_theta));
  };
  double first = pair_making(positive("beta_fast", p.beta_fast));
  double last = pair_making(positive("beta_slow", p.beta_slow));
  first = std::max(p.truncate ? std::floor(first) : first, 0.0);
  last = std::min(p.truncate ? std::ceil(last) : last, dim - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (double pair = 0; double& frequency : result.frequencies) {
    frequency = blend(frequency, factor, (pair++ - first) / ramp);
  }

  const auto gain = [&](double weight) {
    return factor <= 1 ? 1 : 1 + 0.1 * weight * f64::log(factor);
  };
  result.scale =
      p.mscale != 0 && p.mscale_all_dim != 0
          ? gain(positive("mscale", p.mscale)) / gain(positive("mscale_all_dim", p.mscale_all_dim))
          : gain(1);
}

/// LongRoPE lists a divisor for each pair, for short sequences and for long ones.
void scale_as_longrope(const RopeParameters& p, RopeFrequencies& result) {
  const double length = original_length(p);
  const bool is_long = p.seq_len > p.original_max_position_embeddings;
  const std::string_view name = is_long ? "long_factor" : "short_factor";
  const std::vector<double>& divisors = is_long ? p.long_factor : p.short_factor;
  if (divisors.size() != result.frequencies.size()) {
    fail_value(name, " has ", divisors.size(), " elements; expected ", result.frequencies.size(),
               ", one for each pair");
  }
  for (size_t i = 0; i < divisors.size(); ++i) result.frequencies[i] /= positive(name, divisors[i]);
  if (p.attention_factor != 0) return;
  if (length < 2) fail_value("original_max_position_embeddings is 1; longrope needs at least 2");
  const double factor = factor_or_ratio(p);
  if (factor > 1) result.scale = std::sqrt(1 + f64::log(factor) / f64::log(length));
}

/// It is not inlined, so that its arithmetic stays between the caller's changes of mode.
[[gnu::noinline]] RopeFrequencies frequencies_of(int64_t head_dim, const RopeParameters& p) {
  if (head_dim < 0 || head_dim > kWidestHead) {
    fail_value("head_dim is ", head_dim, "; expected 0 to ", kWidestHead);
  }
  if (!(p.partial_rotary_factor >= 0 && p.partial_rotary_factor <= 1)) {
    fail_value("partial_rotary_factor is ", p.partial_rotary_factor, "; expected 0 to 1");
  }
  const auto width = static_cast<int64_t>(static_cast<double>(head_dim) * p.partial_rotary_factor);
  if (width % 2 != 0) {
    fail_value("head_dim * partial_rotary_factor is ", width, "; expected an even number");
  }
  const auto dim = static_cast<double>(width);
  double log_theta = f64::log(positive("rope_theta", p.rope_theta));
  if (p.rope_type == RopeType::dynamic) log_theta += dynamic_log_growth(p, dim);

  RopeFrequencies result{std::vector<double>(static_cast<size_t>(width / 2))};
  for (double pair = 0; double& frequency : result.frequencies) {
    frequency = f64::exp(-2 * pair++ / dim * log_theta);
  }
  switch (p.rope_type) {
    case RopeType::plain:
    case RopeType::dynamic:
      return result;
    case RopeType::linear:
      for (double& frequency : result.frequencies) frequency /= positive("factor", p.factor);
      return result;
    case RopeType::llama3:
      scale_as_llama3(p, result);
      return result;
    case RopeType::yarn:
    case RopeType::longrope:
      p.rope_type == RopeType::yarn ? scale_as_yarn(p, dim, result) : scale_as_longrope(p, result);
      if (p.attention_factor != 0) result.scale = positive("attention_factor", p.attention_factor);
      return result;
  }
  fail_value("rope_type is ", static_cast<int>(p.rope_type), "; expected a RopeType");
}

}  // namespace

RopeFrequencies rope_frequencies(int64_t head_dim, const RopeParameters& parameters) {
  const cpu::DefaultFloatMode mode;
  return reporting_bad_alloc([&] { return frequencies_of(head_dim, parameters); });
}

}  // namespace slantile
