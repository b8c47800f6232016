#include "slantile/decoder.hpp"

#include <algorithm>
#include <chrono>

#include "cpu/context.hpp"
#include "format/floats.hpp"
#include "model/cache.hpp"
#include "model/step.hpp"
#include "ops/checks/views.hpp"
#include "runtime/team.hpp"

namespace slantile {
namespace {

/// A long batch goes through the model this many tokens at a time, which bounds the activations.
constexpr int64_t kChunkTokens = 512;

/// A cache grows by half, and by at least this many tokens, so that copying it costs little.
constexpr int64_t kLeastGrowth = 64;

/// What a calling thread keeps from one step to the next.
struct Kept {
  cpu::Team team;
  cpu::Arena activations;
  bool in_step = false;
};

void check_request(const model::Model& model, const DecoderRequest& request, size_t index) {
  const int64_t count = std::ssize(request.tokens);
  if (count == 0) fail_value("sequence ", index, " has no tokens; expected at least one");
  if (request.logit_rows < 0 || request.logit_rows > count) {
    fail_value("sequence ", index, " asks for ", request.logit_rows,
               " rows of logits; expected 0 to ", count);
  }
  if (count > model.constants.context - request.cache->size()) {
    fail_value("sequence ", index, " would have ", request.cache->size() + count,
               " tokens; the model's context is full at ", model.constants.context);
  }
  for (const int64_t token : request.tokens) {
    if (token >= 0 && token < model.vocabulary) continue;
    fail_value("sequence ", index, " has the token ", token,
               ", which is outside the vocabulary; expected 0 to ", model.vocabulary - 1);
  }
}

void check_logits(const Matrix& logits, int64_t rows, int64_t vocabulary) {
  ops::check_output("logits", logits);
  if (logits.dtype != DType::f32)
    fail_type("logits is ", name_of(logits.dtype), "; expected float32");
  if (logits.rows != rows || logits.cols != vocabulary) {
    fail_value("logits is ", ops::shape_of(logits), "; expected [", rows, ", ", vocabulary, "]");
  }
  if (rows == 0) return;
  const bool is_aligned =
      (reinterpret_cast<uintptr_t>(logits.data) | static_cast<uintptr_t>(logits.row_stride)) %
          F32::kSize ==
      0;
  if (!is_aligned || logits.col_stride != F32::kSize ||
      (rows > 1 && logits.row_stride < vocabulary * F32::kSize)) {
    fail_value("logits has strides of ", logits.row_stride, " and ", logits.col_stride,
               " bytes; expected aligned, contiguous rows");
  }
}

/// Runs `undo` when it goes out of scope.
template <class Undo>
class AtExit {
 public:
  explicit AtExit(Undo undo) : undo_(undo) {}
  AtExit(const AtExit&) = delete;
  AtExit& operator=(const AtExit&) = delete;
  ~AtExit() { undo_(); }

 private:
  Undo undo_;
};

/// Cuts the requests into chunks, and runs those in order.
void run_chunks(model::Step& step, std::span<const DecoderRequest> requests, Matrix logits,
                FunctionRef<void()> before_each_block) {
  int64_t pieces = 0;
  int64_t room = kChunkTokens;
  const auto run_chunk = [&] {
    const int64_t written = step.run(std::exchange(pieces, 0), logits, before_each_block);
    logits = model::rows_of(logits, {written, logits.rows});
    room = kChunkTokens;
  };
  for (const DecoderRequest& request : requests) {
    const Range all{0, std::ssize(request.tokens)};
    for (Range part = all.piece(0, room); !part.empty(); part = all.piece(part.end, room)) {
      step.pieces()[pieces++] = {.cache = request.cache,
                                 .tokens = request.tokens.subspan(static_cast<size_t>(part.begin),
                                                                  static_cast<size_t>(part.size())),
                                 .position = request.cache->size() + part.begin,
                                 .logit_rows = std::clamp<int64_t>(
                                     part.end - (all.end - request.logit_rows), 0, part.size())};
      room -= part.size();
      if (room == 0) run_chunk();
    }
  }
  if (pieces > 0) run_chunk();
}

void run_requests(const model::Model& model, std::span<const DecoderRequest> requests,
                  int64_t tokens, const Matrix& logits, const std::function<void()>& poll) {
  Kept& kept = per_thread<Kept>();
  if (std::exchange(kept.in_step, true)) fail_value("forward was called from its own poll");
  const AtExit leave([&] { kept.in_step = false; });
  cpu::Context context = cpu::default_context();
  kept.team.reserve(context.threads);
  context.team = &kept.team;

  const int64_t most_tokens = std::min(tokens, kChunkTokens);
  cpu::Carver measure;
  const model::Step measured(context, model, most_tokens, measure);
  cpu::Carver memory(kept.activations.take(1, measure.bytes()).of(0));
  model::Step step(context, model, most_tokens, memory);

  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kPollInterval(50);
  Clock::time_point polled = Clock::now();
  run_chunks(step, requests, logits, [&] {
    if (!poll || Clock::now() - polled < kPollInterval) return;
    poll();
    polled = Clock::now();
  });
}

}  // namespace

Decoder::Decoder(DecoderWeights weights, DType dtype)
    : model_(reporting_bad_alloc(
          [&] { return std::make_shared<const model::Model>(std::move(weights), dtype); })) {}

int64_t Decoder::vocabulary() const { return model_->vocabulary; }

void Decoder::forward(std::span<const DecoderRequest> requests, const Matrix& logits,
                      const std::function<void()>& poll) const {
  size_t claimed = 0;
  const AtExit release([&] {
    for (const DecoderRequest& request : requests.first(claimed))
      KvCache::Claim::release(*request.cache);
  });
  int64_t tokens = 0;
  int64_t logit_rows = 0;
  for (const DecoderRequest& request : requests) {
    if (request.cache == nullptr) fail_value("sequence ", claimed, " has no cache");
    if (request.cache->model_ != model_)
      fail_value("the cache of sequence ", claimed, " belongs to another model");
    KvCache::Claim::take(*request.cache);
    check_request(*model_, request, claimed++);
    tokens += std::ssize(request.tokens);
    logit_rows += request.logit_rows;
  }
  check_logits(logits, logit_rows, model_->vocabulary);

  reporting_bad_alloc([&] {
    for (const DecoderRequest& request : requests) {
      KvCache& cache = *request.cache;
      const int64_t needed = cache.size() + std::ssize(request.tokens);
      if (needed <= cache.capacity_) continue;
      const int64_t wanted = std::max(needed + kLeastGrowth, cache.capacity_ * 3 / 2);
      cache.reallocate(std::min(wanted, model_->constants.context), cache);
    }
    run_requests(*model_, requests, tokens, logits, poll);
  });
  // Until here the new keys and values lay beyond each cache's size, where nothing reads them.
  for (const DecoderRequest& request : requests) request.cache->size_ += std::ssize(request.tokens);
}

}  // namespace slantile
