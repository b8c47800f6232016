// The Hopper kernel of FlatQuant, for integer formats and factors of up to 128 rows. A team of warp
// groups takes a token at a time, and each group 64 of its columns.
//
// It computes t' = p2' @ x' and z' = t' @ p1', so that t' is rounded in registers and is there the
// left operand of the second product. z stays in registers too, and only its codes pass through
// shared memory. The columns of p2 are ordered so that a lane holds both codes of a byte.
#include "cuda/hopper/roles.hpp"
#include "cuda/quant/encoder.hpp"

namespace slantile::cuda {
namespace {

constexpr int kLargestSide = 128;

/// Tokens are padded with zeros to kM x kN.
template <class Format, int kM, int kN>
struct HopperFlatQuant {
  static constexpr int kMostThreads = 4 * kGroupThreads;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kTeamWarps = kN / 16;
  static constexpr int kTeamThreads = kTeamWarps * kWarpLanes;
  static constexpr int kTeams = kMostThreads / kTeamThreads;
  static constexpr int kStages = kM == 64 ? 4 : 2;

  // Each matrix lies in shared memory as one stage for every 64 of its K.
  static constexpr Shared kTokenBytes = 2 * kM * kN;
  static constexpr Shared kP1 = 2 * kN * kN;
  static constexpr Shared kTokens = kP1 + 2 * kM * kM;
  static constexpr Shared kCodes = kTokens + kTeams * kStages * kTokenBytes;
  static constexpr Shared kFull = kCodes + kTeams * kM * kLineBytes;
  static constexpr Shared kPeaks = kFull + kTeams * kStages * 8;
  static constexpr int kSharedBytes = kPeaks + kTeams * kTeamWarps * 4;
  static_assert(kSharedBytes <= 227 * 1024);

  TensorMap x;
  ConstMatrix p1;
  ConstMatrix p2_transposed;
  Quantized out;
  int tokens;
  float clip_ratio;
  int32_t qmax;
  bool has_byte_codes;

  SLANTILE_DEVICE void run() const {
    const int team = uniform(thread_index() / kTeamThreads);
    const int thread = thread_index() % kTeamThreads;
    const int first = static_cast<int>(team * block_count() + block_index());
    const int apart = static_cast<int>(kTeams * block_count());
    if (thread == 0) {
      for (int stage = 0; stage < kStages; ++stage) init_barrier(full(team, stage), 1);
      prefetch(x);
    }
    follow_earlier_kernels();
    if (thread == 0) {
      for (int stage = 0; stage < kStages; ++stage) fetch(team, stage, first + stage * apart);
    }
    stage_factor<kN, true>(0, p2_transposed);
    stage_factor<kM, false>(kP1, p1);
    publish_stores();
    sync_block();

    Turn turn;
    SLANTILE_ROLLED
    for (int token = first; token < tokens; token += apart, turn.advance(kStages)) {
      float z[kM / 8][4];
      await(full(team, turn.stage), turn.parity);
      transform(z, uniform(thread / kGroupThreads), room_of(team, turn.stage));
      // The barrier in here also frees the stage, and the room of the last token's codes.
      const float scale = int_scale(peak_of_team(z, team, thread), clip_ratio, qmax);
      if (thread == 0) {
        fetch(team, turn.stage, token + kStages * apart);
        store_bits(out.scales.data + token * out.scales.row_stride, 4, bits_of(scale));
      }
      const Shared codes = kCodes + team * kM * kLineBytes;
      const IntRounder rounder(scale, qmax);
      has_byte_codes ? put<8>(codes, z, rounder, thread) : put<4>(codes, z, rounder, thread);
      sync_team(1 + team, kTeamThreads);
      write(out.codes.data + token * out.codes.row_stride, codes, thread);
    }
  }

 private:
  SLANTILE_DEVICE static Shared full(int team, int stage) {
    return kFull + 8 * (team * kStages + stage);
  }
  SLANTILE_DEVICE static Shared room_of(int team, int stage) {
    return kTokens + (team * kStages + stage) * kTokenBytes;
  }

  SLANTILE_DEVICE void fetch(int team, int stage, int token) const {
    if (token >= tokens) return;
    arrive_and_expect(full(team, stage), kTokenBytes);
    SLANTILE_UNROLLED
    for (int step = 0; step < kN / kStepDepth; ++step) {
      load_box(room_of(team, stage) + step * kM * kLineBytes, x, {step * kStepDepth, 0, token},
               full(team, stage));
    }
  }

  /// With kPairs, lines g and g + 8 of each 16 hold rows 2 g and 2 g + 1.
  template <int kSide, bool kPairs>
  SLANTILE_DEVICE static void stage_factor(Shared to, const ConstMatrix& factor) {
    SLANTILE_UNROLLED
    for (int pass = 0; pass < kSide * kSide / 8 / kMostThreads; ++pass) {
      const int line = thread_index() % kSide;
      const int chunk = (pass * kMostThreads + thread_index()) / kSide;
      const int row = kPairs ? line / 16 * 16 + line % 8 * 2 + line / 8 % 2 : line;
      const int count = row < factor.rows ? within(factor.cols - 8 * chunk, 8) : 0;
      store_shared(
          to + chunk / 8 * kSide * kLineBytes + chunk_at(line, chunk % 8),
          gather<uint16_t>(factor.data + (row * factor.row_stride + 8 * chunk * factor.col_stride),
                           factor.col_stride, count));
    }
  }

  SLANTILE_DEVICE static void transform(float (&acc)[kM / 8][4], int group, Shared token) {
    begin_wgmmas();
    SLANTILE_UNROLLED
    for (int slice = 0; slice < kN / 16; ++slice) {
      const Shared step = slice / 4 * kLineBytes;
      wgmma(Format{}, acc, StagedOperand<>{step * kN + group * kPanelBytes},
            StagedOperand<>{token + step * kM}, slice % 4, slice > 0);
    }
    commit_wgmmas();
    wait_wgmmas<0>();
    pin(acc);
    Chunk t[kM / 16];
    SLANTILE_UNROLLED
    for (int i = 0; i < kM / 16; ++i) t[i] = rounded(Format{}, acc[2 * i], acc[2 * i + 1]);
    pin(t);
    begin_wgmmas();
    SLANTILE_UNROLLED
    for (int slice = 0; slice < kM / 16; ++slice) {
      const Shared step = slice / 4 * kLineBytes;
      wgmma(Format{}, acc, t[slice], StagedOperand<>{kP1 + step * kM}, slice % 4, slice > 0);
    }
    commit_wgmmas();
    wait_wgmmas<0>();
    pin(acc);
  }

  /// The padding is zero, or NaN in a token whose peak is not finite anyway.
  SLANTILE_DEVICE static uint32_t peak_of_team(const float (&z)[kM / 8][4], int team, int thread) {
    float peaks[4]{};
    SLANTILE_UNROLLED
    for (int i = 0; i < kM / 2; ++i) peaks[i % 4] = raised_peak(peaks[i % 4], z[i / 4][i % 4]);
    const float peak =
        raised_peak(raised_peak(peaks[0], peaks[1]), raised_peak(peaks[2], peaks[3]));
    const uint32_t of_warp = highest_of_lanes(bits_of(peak));
    const Shared room = kPeaks + team * kTeamWarps * 4;
    if (lane_index() == 0) store_shared(room + thread / kWarpLanes * 4, of_warp);
    sync_team(1 + team, kTeamThreads);
    return highest_of_lanes(load_shared<uint32_t>(room + lane_index() % kTeamWarps * 4));
  }

  /// Leaves the codes of each row of z in one line.
  template <int kBits>
  SLANTILE_DEVICE static void put(Shared to, const float (&z)[kM / 8][4], const IntRounder& rounder,
                                  int thread) {
    using Pair = std::conditional_t<kBits == 8, uint16_t, uint8_t>;
    const int byte = (thread / kWarpLanes * 8 + lane_index() / 4) * sizeof(Pair);
    SLANTILE_UNROLLED
    for (int i = 0; i < kM / 4; ++i) {
      const float(&four)[4] = z[i / 2];
      const uint32_t pair = (rounder.code(four[i % 2]) & ((1U << kBits) - 1)) |
                            rounder.code(four[i % 2 + 2]) << kBits;
      store_shared(to + chunk_at(lane_index() % 4 * 2 + i % 2, byte / 16) + byte % 16 +
                       i / 2 * 8 * kLineBytes,
                   static_cast<Pair>(pair));
    }
  }

  SLANTILE_DEVICE void write(std::byte* to, Shared from, int thread) const {
    const int row_bytes = static_cast<int>(p2_transposed.rows) >> (has_byte_codes ? 0 : 1);
    const int left = row_bytes - thread % 8 * 16;
    if (left <= 0) return;
    const bool by_chunks = is_aligned(16, to, row_bytes);
    SLANTILE_UNROLLED
    for (int top = 0; top < kM; top += kTeamThreads / 8) {
      const int row = top + thread / 8;
      if (row >= p1.rows) return;
      const auto chunk = load_shared<Chunk>(from + chunk_at(row, thread % 8));
      std::byte* place = to + (row * row_bytes + thread % 8 * 16);
      if (by_chunks) {
        store_global(place, chunk);
        continue;
      }
      SLANTILE_UNROLLED
      for (int word = 0; word < 4; ++word) {
        if (4 * word < left) store_global(place + 4 * word, chunk.at[word]);
      }
    }
  }
};

}  // namespace

bool suits_hopper(const FlatTokens& x, const ConstMatrix& p2, const Quantized& out) {
  const ConstMatrix& token = x.first;
  return !has_group_scales(out.format) && !p2.empty() && token.rows > 0 &&
         token.rows <= kLargestSide && token.cols <= kLargestSide && token.cols % 8 == 0 &&
         token.col_stride == 2 && is_aligned(16, token.data) && out.rows() < kLongestTmaAxis &&
         (token.rows == 1 || is_tma_stride(token.row_stride, 2 * token.cols)) &&
         (out.rows() == 1 || is_tma_stride(x.stride, 2 * token.cols)) &&
         out.codes.col_stride == 1 && is_aligned(4, out.codes.data, out.codes.row_stride);
}

void launch_hopper_flat_quant(const Device& device, const FlatTokens& x, const ConstMatrix& p1,
                              const ConstMatrix& p2, const Quantized& out, float clip_ratio) {
  const ConstMatrix& token = x.first;
  const Tensor tokens{token.data,       2,          token.cols, token.rows,
                      token.row_stride, out.rows(), x.stride};
  const auto run = [&]<class Format, int kM, int kN>() {
    using Body = HopperFlatQuant<Format, kM, kN>;
    launch(device,
           {.blocks = smaller(out.rows(), device.gpu().multiprocessors),
            .threads = Body::kMostThreads,
            .shared_bytes = Body::kSharedBytes,
            .starts_early = true},
           Body{map_of(tokens, {kStepDepth, kM}), p1, p2.transposed(), out,
                static_cast<int>(out.rows()), clip_ratio, largest_integer(out.format),
                has_byte_codes(out.format)});
  };
  const auto run_as = [&]<class Format>(Format /*format*/) {
    if (token.rows > 64) return run.template operator()<Format, 128, 128>();
    if (token.cols > 64) return run.template operator()<Format, 64, 128>();
    run.template operator()<Format, 64, 64>();
  };
  token.dtype == DType::f16 ? run_as(F16{}) : run_as(Bf16{});
}

}  // namespace slantile::cuda
