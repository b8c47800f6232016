// Threads call every operator at once, from a cold start, while others tune and change the
// settings. Each result must have the bits of a lone call. It is meant for ThreadSanitizer, and so
// needs neither GoogleTest nor the rig. With --race it makes a mistake that the sanitizer must
// report.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "slantile/decoder.h"

namespace {

using Floats = std::vector<float>;

constexpr int kCallers = 6;
constexpr int kRanks = 3;
constexpr int64_t kRows = 96;
constexpr int64_t kSide = 256;

void require(bool holds, const char* complaint) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", complaint);
  std::_Exit(EXIT_FAILURE);
}

void check(slantile_status status) { require(status == SLANTILE_OK, slantile_last_error()); }

/// Small integers, whose sums are exact in any order.
const Floats& numbers() {
  static const Floats values = [] {
    Floats all(4 * kSide * kSide);
    for (size_t i = 0; i < all.size(); ++i) all[i] = static_cast<float>(i * i % 7) - 2;
    return all;
  }();
  return values;
}

slantile_matrix view(const Floats& values, int64_t rows, int64_t cols = kSide) {
  return slantile_row_major(values.data(), SLANTILE_F32, rows, cols, cols);
}
slantile_matrix input(int64_t rows, int64_t cols = kSide) { return view(numbers(), rows, cols); }
slantile_batch four(slantile_matrix first) { return {first, 4, first.rows * first.row_stride}; }

constexpr std::array<int64_t, 4> kLengths{kRows, 0, 7, 50};
slantile_vector lengths() { return slantile_contiguous(kLengths.data(), SLANTILE_I64, 4); }

void dense(Floats& out) {
  check(slantile_matmul(nullptr, input(kRows), input(kSide), view(out, kRows), nullptr, 1, 0,
                        nullptr));
}

void few_rows_packed(Floats& out) {
  slantile_matrix packed{};
  check(slantile_pack(input(kSide, 4 * kSide), &packed));
  check(
      slantile_matmul(nullptr, input(2), packed, view(out, 2, 4 * kSide), nullptr, 1, 0, nullptr));
  slantile_free(packed.data);
}

void masked(Floats& out) {
  const slantile_vector rows = lengths();
  const slantile_valid valid{.lengths = &rows, .zero_invalid = 1};
  check(slantile_masked_bmm(nullptr, four(input(kSide)), four(input(kSide)), four(view(out, kSide)),
                            &valid, 1, 0, nullptr));
}

void grouped(Floats& out) {
  check(slantile_grouped_matmul(nullptr, input(kSide), four(input(kSide)), lengths(),
                                view(out, kSide), 1, nullptr));
}

void dot(Floats& out) {
  const float* x = numbers().data();
  check(slantile_dot(nullptr, std::ssize(numbers()), x, 1, x, -1, SLANTILE_F32, out.data()));
}

struct Codes {
  Codes(int format, int64_t rows, int64_t cols)
      : codes(rows * cols),
        scales(rows * cols),
        view(slantile_quantized_rows(codes.data(), scales.data(), format, rows, cols)) {}

  std::vector<char> codes;
  std::vector<char> scales;
  slantile_quantized view;
};

template <int kFormat>
void quantised_layer(Floats& out) {
  const Codes x(kFormat, kRows, kSide);
  const Codes w(kFormat, 4 * kSide, kSide);
  const slantile_matrix factor = input(16, 16);
  check(slantile_flat_quant(nullptr, {factor, kRows, kSide * 4}, factor, &factor, x.view, 1, 0, 0));
  check(slantile_quantize(nullptr, input(4 * kSide), w.view, 1, 0));
  check(slantile_dequantize(nullptr, w.view, view(out, 4 * kSide)));
  check(slantile_quant_matmul(nullptr, x.view, w.view, view(out, kRows, 4 * kSide), nullptr));
  Codes memory(kFormat, 4 * kSide, kSide);
  slantile_packed_quantized packed{};
  check(slantile_pack_quantized(w.view, memory.codes.data(), memory.scales.data(), &packed));
  check(
      slantile_packed_quant_matmul(nullptr, x.view, packed, view(out, kRows, 4 * kSide), nullptr));
}

void shared_token(Floats& out) {
  const Codes x(SLANTILE_INT8, 1, kSide * kRows);
  const slantile_matrix right = input(kSide);
  check(slantile_flat_quant(nullptr, {input(kRows), 1}, input(kRows, kRows), &right, x.view, 1, 0,
                            SLANTILE_FLAT_SPLIT));
  check(slantile_dequantize(nullptr, x.view, view(out, 1, kSide * kRows)));
}

/// All the callers share it. It has one block, with four experts.
const slantile_decoder* shared_decoder() {
  static const slantile_decoder* const decoder = [] {
    const slantile_vector norm = slantile_contiguous(numbers().data(), SLANTILE_F32, kSide);
    const std::array squares{input(kSide), input(kSide), input(kSide), input(kSide)};
    const slantile_linear_layer dense{1, squares.data()};
    const slantile_linear_layer experts{4, squares.data()};
    const slantile_router router{input(4), 2};
    const slantile_decoder_block block{.attention_norm = norm,
                                       .qkv = {dense, dense, dense},
                                       .out = dense,
                                       .mlp_norm = norm,
                                       .gate_up = {experts, experts},
                                       .down = experts,
                                       .router = &router};
    const slantile_decoder_weights weights{.embedding = input(kSide),
                                           .blocks = &block,
                                           .block_count = 1,
                                           .final_norm = norm,
                                           .head = dense,
                                           .heads = 4,
                                           .kv_heads = 4,
                                           .head_size = kSide / 4,
                                           .context = 100,
                                           .activation = SLANTILE_ACTIVATION_SILU};
    slantile_decoder* made = nullptr;
    check(slantile_decoder_create(&weights, SLANTILE_F32, nullptr, 0, &made));
    return made;
  }();
  return decoder;
}

void whole_model(Floats& out) {
  slantile_cache* cache = nullptr;
  check(slantile_cache_create(shared_decoder(), &cache));
  for (const int64_t count : {4, 1, 4}) {
    const slantile_request request{cache, kLengths.data(), count, 1};
    check(slantile_decoder_forward(shared_decoder(), &request, 1, view(out, 1), nullptr, nullptr));
  }
  slantile_cache_destroy(cache);
}

constexpr std::array kOperators{dense,
                                few_rows_packed,
                                masked,
                                grouped,
                                dot,
                                quantised_layer<SLANTILE_INT4>,
                                quantised_layer<SLANTILE_MXFP4>,
                                shared_token,
                                whole_model};

Floats result_of(size_t which) {
  Floats out(numbers().size());
  kOperators[which](out);
  return out;
}

void change_settings(int64_t round) {
  check(slantile_set_num_threads(2 + round % 3));
  check(slantile_set_isa(round % 8 == 7 ? "avx2" : "portable"));
  slantile_info info{};
  check(slantile_get_info(&info));
  require(slantile_set_num_threads(-round) == SLANTILE_BAD_VALUE &&
              std::string(slantile_last_error()).find(std::to_string(-round)) != std::string::npos,
          "another thread's error was reported");
}

/// Sends are copied at once. Receives are served when their rank asks.
struct Mailbox {
  static inline std::mutex mutex;
  static inline std::array<std::array<std::deque<std::string>, kRanks>, kRanks> mail;

  int rank;
  std::deque<std::deque<slantile_message>> rounds;

  static const char* start(void* context, const slantile_message* receives, int64_t receive_count,
                           const slantile_message* sends, int64_t send_count) {
    auto& self = *static_cast<Mailbox*>(context);
    const std::lock_guard lock(mutex);
    self.rounds.emplace_back(receives, receives + receive_count);
    std::for_each(sends, sends + send_count, [&](const slantile_message& each) {
      mail[each.peer][self.rank].emplace_back(static_cast<char*>(each.data), each.bytes);
    });
    return nullptr;
  }

  static const char* finish(void* context, double /*seconds*/, int* done) {
    auto& self = *static_cast<Mailbox*>(context);
    const std::lock_guard lock(mutex);
    for (auto& open = self.rounds.front(); !open.empty(); open.pop_front()) {
      auto& letters = mail[self.rank][open.front().peer];
      if (letters.empty()) return nullptr;
      std::copy(letters.front().begin(), letters.front().end(),
                static_cast<char*>(open.front().data));
      letters.pop_front();
    }
    self.rounds.pop_front();
    *done = 1;
    return nullptr;
  }
};

void be_a_rank(int rank) {
  Mailbox mailbox{rank};
  slantile_group* group = nullptr;
  // Each rank has another kind of progress.
  check(slantile_group_create({&mailbox, rank, kRanks, rank, 5000, Mailbox::start, Mailbox::finish},
                              &group));
  const Floats own = result_of(0);
  const auto repeats = [&](const Floats& got, int64_t first_row, float times) {
    for (size_t i = 0; i < got.size(); ++i) {
      require(got[i] == times * own[(first_row * kSide + i) % (kRows * kSide)], "a rank is wrong");
    }
  };
  const slantile_dist_options options{.chunks = 3};
  const slantile_matrix a = input(kRows);
  const slantile_matrix b = input(kSide);
  Floats out(kRanks * kRows * kSide);
  require(slantile_matmul_all_reduce(group, rank == 1 ? slantile_matrix{} : a, b, view(out, kRows),
                                     &options) == SLANTILE_BAD_TYPE,
          "a rank did not hear of another's bad argument");
  check(slantile_all_gather_matmul(group, a, b, view(out, kRanks * kRows), nullptr, &options));
  repeats(out, 0, 1);
  out.resize(kRows * kSide);
  check(slantile_matmul_all_reduce(group, a, b, view(out, kRows), &options));
  repeats(out, 0, kRanks);
  out.resize(kRows / kRanks * kSide);
  check(slantile_matmul_reduce_scatter(group, a, b, view(out, kRows / kRanks), &options));
  repeats(out, rank * kRows / kRanks, kRanks);
  slantile_group_destroy(group);
}

void call_all_at_once() {
  std::array<std::array<Floats, kOperators.size()>, kCallers> results;
  std::vector<std::thread> threads;
  for (size_t caller = 0; caller < kCallers; ++caller) {
    threads.emplace_back([&, caller] {
      for (size_t step = 0; step < kOperators.size(); ++step) {
        const size_t which = (caller / 2 * 3 + step) % kOperators.size();
        results[caller][which] = result_of(which);
        change_settings(static_cast<int64_t>(caller + step));
        if (step != caller) continue;
        check(slantile_tune(nullptr, {2, 16, 64, SLANTILE_F32}, nullptr, nullptr, nullptr));
      }
    });
  }
  for (int rank = 0; rank < kRanks; ++rank) threads.emplace_back(be_a_rank, rank);
  for (std::thread& thread : threads) thread.join();
  for (size_t which = 0; which < kOperators.size(); ++which) {
    const Floats alone = result_of(which);
    for (const auto& each : results)
      require(each[which] == alone, "a result differs from a lone one");
  }
}

void share_an_output() {
  check(slantile_set_num_threads(2));
  Floats out(numbers().size());
  std::thread other([&] { dense(out); });
  dense(out);
  other.join();
}

}  // namespace

int main(int argc, char** argv) {
  std::string cache = std::filesystem::temp_directory_path() / "slantile-callers-XXXXXX";
  require(mkdtemp(cache.data()) != nullptr, "no temporary folder");
  setenv("SLANTILE_CACHE_DIR", cache.c_str(), 1);
  // The sanitizer does not see accesses of more than 16 bytes.
  setenv("SLANTILE_ISA", "portable", 1);
  unsetenv("SLANTILE_AUTOTUNE");
  if (argc > 1 && std::string(argv[1]) == "--race") {
    share_an_output();
  } else {
    call_all_at_once();
    setenv("SLANTILE_CACHE_DIR", "/dev/null/unwritable", 1);  // plans are then shared in memory
    call_all_at_once();
    std::printf("%d callers and %d ranks at once have the bits of one\n", kCallers, kRanks);
  }
  std::filesystem::remove_all(cache);
}
