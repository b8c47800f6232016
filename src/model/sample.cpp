// A vocabulary is long, and few of its tokens matter. So vector loops sum it up in blocks, and
// scalar code looks only into the blocks that can hold a candidate.
#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "base/per_thread.hpp"
#include "cpu/context.hpp"
#include "format/floats.hpp"
#include "ops/checks/views.hpp"
#include "runtime/float_mode.hpp"
#include "slantile/decoder.hpp"

namespace slantile {
namespace {

constexpr size_t kBlock = 64;
constexpr size_t kLanes = 4;
/// Every processor has vectors of this width, so one order of summation serves them all.
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

struct Candidate {
  float value;  ///< a logit, and later a probability
  int32_t token;
};

struct Scratch {
  std::vector<float> values;  ///< whole blocks
  std::vector<float> blocks;  ///< the largest of each block's values, or their sum
  std::vector<float> spare;
  std::vector<Candidate> candidates;
};

bool is_likelier(Candidate x, Candidate y) {
  return x.value > y.value || (x.value == y.value && x.token < y.token);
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

Lanes load(const float* from) {
  Lanes lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

Matrix row_of(std::vector<float>& values) {
  return Matrix::row_major(values.data(), DType::f32, 1, std::ssize(values));
}

/// The first of the largest logits. It leaves each block's largest in `blocks`.
size_t likeliest(Scratch& scratch) {
  auto is_bounded = Lanes{} == 0;
  for (size_t block = 0; block < scratch.blocks.size(); ++block) {
    const float* first = &scratch.values[block * kBlock];
    Lanes most = load(first);
    for (size_t index = 0; index < kBlock; index += kLanes) {
      const Lanes lanes = load(first + index);
      is_bounded &= lanes <= FLT_MAX;
      most = most > lanes ? most : lanes;
    }
    scratch.blocks[block] = std::max(std::max(most[0], most[1]), std::max(most[2], most[3]));
  }
  const auto best = std::ranges::max_element(scratch.blocks);
  if ((is_bounded[0] & is_bounded[1] & is_bounded[2] & is_bounded[3]) == 0 || *best < -FLT_MAX) {
    fail_value("the logits hold NaN or Inf, or no finite value");
  }
  size_t token = static_cast<size_t>(best - scratch.blocks.begin()) * kBlock;
  while (scratch.values[token] != *best) ++token;
  return token;
}

/// Leaves each block's sum in `blocks`, and returns theirs.
double sum_blocks(Scratch& scratch) {
  for (size_t block = 0; block < scratch.blocks.size(); ++block) {
    Lanes sum{};
    for (size_t index = 0; index < kBlock; index += kLanes) {
      sum += load(&scratch.values[block * kBlock + index]);
    }
    scratch.blocks[block] = (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
  return std::accumulate(scratch.blocks.begin(), scratch.blocks.end(), 0.0);
}

/// Adds the tokens of one block whose values are at least `least` to the candidates.
void collect_block(Scratch& scratch, size_t block, float least) {
  std::array<Candidate, kBlock> found;
  size_t count = 0;
  for (size_t token = block * kBlock; token < (block + 1) * kBlock; ++token) {
    found[count] = {scratch.values[token], static_cast<int32_t>(token)};
    count += scratch.values[token] >= least ? 1 : 0;
  }
  scratch.candidates.insert(scratch.candidates.end(), found.data(), found.data() + count);
}

void collect(Scratch& scratch, float least) {
  for (size_t block = 0; block < scratch.blocks.size(); ++block) {
    if (scratch.blocks[block] >= least) collect_block(scratch, block, least);
  }
}

/// Makes the `count` largest logits the candidates, in order. `blocks` holds the blocks' largest.
void collect_top(Scratch& scratch, int64_t count) {
  float least = -FLT_MAX;
  if (count <= std::ssize(scratch.blocks)) {
    scratch.spare = scratch.blocks;
    const auto last = scratch.spare.begin() + count - 1;
    std::ranges::nth_element(scratch.spare, last, std::greater{});
    least = std::max(least, *last);
  }
  collect(scratch, least);
  std::vector<Candidate>& candidates = scratch.candidates;
  const auto end = candidates.begin() + std::min<int64_t>(count, std::ssize(candidates));
  std::ranges::partial_sort(candidates, end, is_likelier);
  candidates.erase(end, candidates.end());
}

void to_probabilities(const cpu::Isa& isa, std::vector<float>& logits, float largest,
                      double temperature) {
  // The largest is taken away first, so that no small temperature can overflow a product upwards.
  const auto scale = static_cast<float>(std::clamp<double>(1 / temperature, FLT_MIN, FLT_MAX));
  for (float& logit : logits) logit = (logit - largest) * scale;
  isa.rowwise->softmax(row_of(logits), row_of(logits));
}

double total_of(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& each : candidates) total += each.value;
  return total;
}

/// Keeps the fewest of the likeliest whose probabilities reach `wanted`. A histogram of their first
/// bits finds the bin in which that happens, so only that bin is sorted.
void keep_mass(std::vector<Candidate>& candidates, double wanted) {
  const auto bin_of = [](Candidate each) { return bits_of(each.value) >> 21; };
  std::array<double, 512> masses{};  // A probability is below 2.
  uint32_t last = 0;
  for (const Candidate& each : candidates) {
    masses[bin_of(each)] += each.value;
    last = std::max(last, bin_of(each));
  }
  for (; last > 0 && masses[last] < wanted; --last) wanted -= masses[last];

  std::erase_if(candidates, [&](Candidate each) { return bin_of(each) < last; });
  auto next = candidates.begin();
  for (Candidate& each : candidates) {  // std::partition's order differs between libraries.
    if (bin_of(each) > last) std::swap(each, *next++);
  }
  std::sort(next, candidates.end(), is_likelier);
  while (next != candidates.end() && (wanted > 0 || next == candidates.begin())) {
    wanted -= next++->value;
  }
  candidates.erase(next, candidates.end());
}

/// The candidate at `point` on a line of their probabilities. Rounding can put it past the last.
int64_t candidate_at(std::span<const Candidate> candidates, double point, int64_t otherwise) {
  for (const Candidate& each : candidates) {
    point -= each.value;
    if (point < 0) return each.token;
  }
  return otherwise;
}

/// The caller has put this thread in the default floating-point mode.
[[gnu::noinline]] int64_t draw(const cpu::Isa& isa, const ConstVector& logits, int64_t position,
                               const SampleOptions& options) {
  auto& scratch = per_thread<Scratch>();
  auto& [values, blocks, spare, candidates] = scratch;
  blocks.resize((static_cast<size_t>(logits.size) + kBlock - 1) / kBlock);
  values.resize(blocks.size() * kBlock);
  std::fill(values.begin() + logits.size, values.end(), -INFINITY);
  isa.rowwise->activate(Activation::none, ops::as_row(logits), nullptr,
                        Matrix::row_major(values.data(), DType::f32, 1, logits.size));
  const auto best = static_cast<int64_t>(likeliest(scratch));
  if (options.temperature == 0) return best;

  const float largest = values[static_cast<size_t>(best)];
  const double point = uniform(options.seed, position);
  double total = 0;
  candidates.clear();
  if (options.top_k > 0 && options.top_k < logits.size) {
    collect_top(scratch, options.top_k);
    spare.resize(candidates.size());
    std::ranges::transform(candidates, spare.begin(), &Candidate::value);
    to_probabilities(isa, spare, largest, options.temperature);
    for (size_t index = 0; index < spare.size(); ++index) candidates[index].value = spare[index];
    total = total_of(candidates);
  } else {
    to_probabilities(isa, values, largest, options.temperature);
    total = sum_blocks(scratch);
    if (options.top_p == 1) {
      double left = point * total;
      size_t block = 0;
      for (; block + 1 < blocks.size() && left >= blocks[block]; ++block) left -= blocks[block];
      collect_block(scratch, block, 0);
      return candidate_at(candidates, left, best);
    }
    // Tokens below this together hold less than the share that is dropped.
    const double least = (1 - options.top_p) * total / static_cast<double>(logits.size) / 2;
    collect(scratch, static_cast<float>(least));
  }
  if (options.top_p < 1) keep_mass(candidates, options.top_p * total);
  return candidate_at(candidates, point * total_of(candidates), best);
}

}  // namespace

int64_t sample(const ConstVector& logits, int64_t position, const SampleOptions& options) {
  check_options(logits, options);
  const cpu::Isa& isa = cpu::active_isa();
  const cpu::DefaultFloatMode mode;
  return reporting_bad_alloc([&] { return draw(isa, logits, position, options); });
}

}  // namespace slantile
