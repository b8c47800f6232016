// FlatQuant in one kernel: t = round(x @ p2), z = p1 @ t, and z is quantised. A block takes a token
// at a time, and each warp a strip of 16 columns.
//
// The warp computes its strip of t transposed, as p2' @ x', because `mma` then leaves the
// accumulators just where the second product, p1 @ t, wants its right operand: t is rounded in
// registers and stays there. z goes to shared memory, flat, since nibbles and MXFP4 blocks run
// across its rows.
//
// Each of p2, p1, x and z is held whole if there is room, and else passes through in bands of 32
// rows. With z in bands, the integer formats compute it twice: first for the peak alone.
#include "cuda/quant/encoder.hpp"
#include "cuda/quant/quant.hpp"

namespace slantile::cuda {
namespace {

constexpr int kBand = 32;
constexpr int kMostBands = kLargestFactor / kBand;
constexpr int kStrip = 16;
constexpr int kFewestWarps = 4;

/// A 16-bit matrix, and its place in shared memory, where zeros pad it to whole bands both ways.
struct Staged {
  int64_t row_stride;
  int64_t col_stride;
  int rows;
  int cols;
  Shared start = 0;
  bool is_whole = false;

  explicit Staged(const ConstMatrix& matrix)
      : row_stride(matrix.row_stride),
        col_stride(matrix.col_stride),
        rows(static_cast<int>(matrix.rows)),
        cols(static_cast<int>(matrix.cols)) {}

  [[nodiscard]] constexpr int bands() const { return (rows + kBand - 1) / kBand; }
  [[nodiscard]] constexpr int chunks() const { return (cols + kBand - 1) / kBand * (kBand / 8); }
  /// An odd number of chunks, so that eight rows fall in different banks.
  [[nodiscard]] constexpr int pitch() const { return 16 * (chunks() + 1); }

  SLANTILE_DEVICE void fetch(const std::byte* data, int first_band, int count) const {
    SLANTILE_ROLLED
    for (int i = thread_index(); i < count * kBand * chunks(); i += thread_count()) {
      const int line = i / chunks();
      const int row = first_band * kBand + line;
      const int col = 8 * (i - line * chunks());
      const Shared to = start + line * pitch() + 2 * col;
      if (row >= rows || col >= cols) {
        store_shared(to, Chunk{});
      } else {
        stage_halves(to, data + (row * row_stride + col * col_stride), col_stride, cols - col);
      }
    }
    commit_copies();
  }

  SLANTILE_DEVICE void fetch_if_whole(const std::byte* data) const {
    if (is_whole) fetch(data, 0, bands());
  }

  /// Where a band can be read. The whole block calls it.
  [[nodiscard]] SLANTILE_DEVICE Shared band(const std::byte* data, int index) const {
    if (is_whole) return start + index * kBand * pitch();
    sync_block();
    fetch(data, index, 1);
    wait_copies<0>();
    sync_block();
    return start;
  }

  /// The 16 x 16 block at `row` and `col` of a band: its quarters down the columns, or along the
  /// rows.
  template <bool kTransposed, bool kDownFirst>
  [[nodiscard]] SLANTILE_DEVICE Chunk fragment(Shared band, int row, int col) const {
    const int down = lane_index() >> (kDownFirst ? 3 : 4) & 1;
    const int right = lane_index() >> (kDownFirst ? 4 : 3) & 1;
    return load_matrices<kTransposed>(band + (row + 8 * down + (lane_index() & 7)) * pitch() +
                                      2 * (col + 8 * right));
  }
};

/// z, or a band of it, flat in shared memory.
struct Flat {
  Shared start = 0;
  bool is_whole = false;
  int row_shift = 0;  ///< bits from here up tell neighbouring rows apart

  /// The address is swizzled within groups of 32 values, against bank conflicts down a column and
  /// along a row.
  [[nodiscard]] SLANTILE_DEVICE Shared at(int index) const {
    return start + 4 * (index ^ (index >> row_shift & 3) << 3 ^ (index >> 3 & 4));
  }

  [[nodiscard]] SLANTILE_DEVICE Eight eight(int first, int end) const {
    if (first + 8 <= end)
      return as_floats(load_shared<Chunk>(at(first)), load_shared<Chunk>(at(first + 4)));
    Eight values;
    SLANTILE_UNROLLED
    for (int i = 0; i < 8; ++i)
      values.at[i] = first + i < end ? load_shared<float>(at(first + i)) : 0;
    return values;
  }
};

struct FlatLayout {
  Staged p2;
  Staged p1;
  Staged x;
  Flat z{};
  int64_t bytes = kAcrossBlockBytes;

  /// Gives each matrix one band of shared memory, and then the rest of its rows while there is
  /// room.
  void place(int64_t limit) {
    const int z_band = kBand * x.cols * 4;
    int64_t spare = limit - bytes - z_band - kBand * (p2.pitch() + p1.pitch() + x.pitch());
    const auto take = [&](auto& part, int band_bytes, int bands) {
      const int64_t rest = int64_t{band_bytes} * (bands > 0 ? bands - 1 : 0);
      part.is_whole = rest <= spare;
      if (part.is_whole) spare -= rest;
      part.start = static_cast<Shared>(bytes);
      bytes += band_bytes + (part.is_whole ? rest : 0);
    };
    for (Staged* part : {&p2, &p1, &x}) take(*part, kBand * part->pitch(), part->bands());
    take(z, z_band, x.bands());
    z.row_shift = x.cols % 32 == 0 ? __builtin_ctz(static_cast<unsigned>(x.cols)) : 5;
  }
};

template <class Format>
struct FlatQuant : FlatLayout {
  static constexpr int kMostThreads = kLargestFactor / kStrip * kWarpLanes;
  static constexpr int kResidentBlocks = 1;

  const std::byte* p2_data;
  const std::byte* p1_data;
  const std::byte* x_data;
  int64_t token_stride;
  int64_t tokens;
  CodeWriter writer;

  /// The warp's strip of t: for each 16 rows, two right operands of `mma`.
  using Strip = Chunk[2 * kMostBands];

  SLANTILE_DEVICE void run() const {
    p2.fetch_if_whole(p2_data);
    p1.fetch_if_whole(p1_data);
    x.fetch_if_whole(x_data + block_index() * token_stride);
    SLANTILE_ROLLED
    for (int64_t token = block_index(); token < tokens; token += block_count()) {
      wait_copies<0>();
      sync_block();
      Strip t{};
      multiply_right(t, x_data + token * token_stride);
      if (token + block_count() < tokens) {
        sync_block();
        x.fetch_if_whole(x_data + (token + block_count()) * token_stride);
      }
      multiply_left_and_quantize(t, token);
    }
  }

 private:
  SLANTILE_DEVICE static int left() { return kStrip * warp_index(); }
  [[nodiscard]] SLANTILE_DEVICE bool has_strip() const { return left() < x.cols; }

  SLANTILE_DEVICE void multiply_right(Strip& t, const std::byte* token) const {
    SLANTILE_ROLLED
    for (int band = 0; band < x.bands(); ++band) {
      const Shared rows = x.band(token, band);
      Chunk part[2]{};
      if (p2.rows > 0) {
        multiply_band(part, rows);
      } else if (has_strip()) {
        part[0] = x.fragment<true, true>(rows, 0, left());
        part[1] = x.fragment<true, true>(rows, 16, left());
      }
      // Registers cannot be indexed at run time, so every word is visited and one band is selected.
      SLANTILE_UNROLLED
      for (int i = 0; i < 2 * kMostBands * 4; ++i) {
        uint32_t& word = t[i / 4].at[i % 4];
        word = i / 8 == band ? part[i / 4 % 2].at[i % 4] : word;
      }
    }
  }

  SLANTILE_DEVICE void multiply_band(Chunk (&part)[2], Shared rows) const {
    float acc[4][4]{};
    SLANTILE_ROLLED
    for (int band = 0; band < p2.bands(); ++band) {
      const Shared factor = p2.band(p2_data, band);
      if (!has_strip()) continue;
      SLANTILE_UNROLLED
      for (int k = 0; k < kBand; k += 16) {
        const Chunk a = p2.fragment<true, false>(factor, k, left());
        SLANTILE_UNROLLED
        for (int i = 0; i < 2; ++i) {
          const Chunk b = x.fragment<false, false>(rows, 16 * i, band * kBand + k);
          mma(Format{}, acc[2 * i], a, b.at[0], b.at[1]);
          mma(Format{}, acc[2 * i + 1], a, b.at[2], b.at[3]);
        }
      }
    }
    SLANTILE_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const float(&of_rows)[4] = acc[i / 4 * 2 + i % 2];
      part[i / 4].at[i % 4] = round_pair(Format{}, of_rows[i & 2], of_rows[(i & 2) + 1]);
    }
  }

  SLANTILE_DEVICE void multiply_left_and_quantize(const Strip& t, int64_t token) const {
    const int bands = x.bands();
    uint32_t peak = 0;
    SLANTILE_ROLLED
    for (int turn = writer.needs_peak() && !z.is_whole ? -bands : 0; turn < bands; ++turn) {
      const int band = turn < 0 ? turn + bands : turn;
      const Shared factor = p1.band(p1_data, band);
      float acc[2][2][4]{};
      if (has_strip()) add_left_product(acc, factor, t);
      // The padding is zero, or NaN in a token whose peak is not finite anyway.
      for_each_accumulator(acc, [&](int i, int j, int part) {
        peak = higher(peak, magnitude_bits(acc[i][j][part]));
      });
      if (turn < 0) continue;

      const int first_row = z.is_whole ? 0 : band * kBand;
      if (!z.is_whole) sync_block();
      put(acc, band * kBand, first_row);
      if (z.is_whole && band + 1 < bands) continue;
      const int count = (within(x.rows, (band + 1) * kBand) - first_row) * x.cols;
      writer.write(token, first_row * x.cols, count, peak, 0,
                   [&](int first) { return z.eight(first, count); });
    }
  }

  SLANTILE_DEVICE void add_left_product(float (&acc)[2][2][4], Shared factor,
                                        const Strip& t) const {
    SLANTILE_UNROLLED
    for (int band = 0; band < kMostBands; ++band) {
      if (band >= x.bands()) continue;
      SLANTILE_UNROLLED
      for (int i = 0; i < 4; ++i) {
        const int slice = 2 * band + i / 2;
        const Chunk a = p1.fragment<false, true>(factor, i % 2 * 16, 16 * slice);
        mma(Format{}, acc[i % 2][0], a, t[slice].at[0], t[slice].at[1]);
        mma(Format{}, acc[i % 2][1], a, t[slice].at[2], t[slice].at[3]);
      }
    }
  }

  SLANTILE_DEVICE void put(const float (&acc)[2][2][4], int top, int first_row) const {
    SLANTILE_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const int row = top + i / 2 * 8 + lane_index() / 4;
      const int col = left() + i % 2 * 8 + lane_index() % 4 * 2;
      const int index = (row - first_row) * x.cols + col;
      const float low = acc[i / 4][i % 2][i & 2];
      const float high = acc[i / 4][i % 2][(i & 2) + 1];
      if (row >= x.rows || col >= x.cols) continue;
      if (x.cols % 2 == 0) {
        store_shared(z.at(index), Words<2>{{bits_of(low), bits_of(high)}});
      } else {
        store_shared(z.at(index), low);
        if (col + 1 < x.cols) store_shared(z.at(index + 1), high);
      }
    }
  }
};

}  // namespace

void transform_and_quantize(const Device& device, const FlatTokens& x, const ConstMatrix& p1,
                            const ConstMatrix& p2, const Quantized& out,
                            const QuantizeOptions& options) {
  FlatLayout layout{Staged(p2), Staged(p1), Staged(x.first)};
  layout.place(device.gpu().shared_per_block);
  const int64_t strips = ceil_div(x.first.cols, kStrip);
  const int threads = kWarpLanes * static_cast<int>(strips > kFewestWarps ? strips : kFewestWarps);
  const auto run = [&]<class Format>(Format /*format*/) {
    using Body = FlatQuant<Format>;
    const int64_t blocks = device.gpu().resident_blocks(layout.bytes, Body::kMostThreads / threads);
    launch(device, {smaller(out.rows(), blocks), threads, layout.bytes},
           Body{layout, p2.data, p1.data, x.first.data, x.stride, out.rows(), {out, options}});
  };
  if (x.first.dtype == DType::f16) return run(F16{});
  run(Bf16{});
}

}  // namespace slantile::cuda
