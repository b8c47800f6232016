// The small kernels that run before and after the GEMM of a ragged batch. They upload its list of
// entries, list the valid rows of its mask, and zero its padding.
#include "cuda/gemm/padding.hpp"

namespace slantile::cuda {
namespace {

struct UploadEntries {
  static constexpr int kMostThreads = kWarpLanes;
  static constexpr int kResidentBlocks = 1;
  static constexpr int kMost = 30;

  Entry* to;
  int64_t count;
  Entry entries[kMost];

  SLANTILE_DEVICE void run() const {
    if (thread_index() < count) store_global(to + thread_index(), entries[thread_index()]);
  }
};

struct ListValidRows {
  static constexpr int kMostThreads = 256;
  static constexpr int kResidentBlocks = 4;

  ConstMatrix mask;
  ValidRows to;

  SLANTILE_DEVICE void run() const {
    for (int64_t entry = block_index(); entry < mask.rows; entry += block_count()) {
      int32_t* rows = to.rows + entry * to.pitch;
      int32_t count = 0;
      for (int32_t start = 0; start < mask.cols; start += kMostThreads) {
        const int32_t row = start + thread_index();
        const bool is_valid = row < mask.cols && is_set(mask, entry, row);
        const uint32_t votes = ballot(is_valid);
        if (lane_index() == 0) store_shared(4 * warp_index(), count_bits(votes));
        sync_block();
        int32_t place = count + count_bits(votes & ((1U << lane_index()) - 1));
        for (int warp = 0; warp < kMostThreads / kWarpLanes; ++warp) {
          const int of_warp = load_shared<int>(4 * warp);
          if (warp < warp_index()) place += of_warp;
          count += of_warp;
        }
        if (is_valid) store_global(rows + place, row);
        sync_block();
      }
      if (thread_index() != 0) continue;
      const int32_t first = count > 0 ? load_global<int32_t>(rows) : 0;
      const bool has_holes = count > 0 && load_global<int32_t>(rows + count - 1) - first >= count;
      store_global(to.counts + entry, count);
      store_global(to.firsts + entry, has_holes ? -1 : first);
    }
  }
};

struct ZeroInvalid {
  static constexpr int kMostThreads = 256;
  static constexpr int kResidentBlocks = 4;
  static constexpr int kWarps = kMostThreads / kWarpLanes;

  GemmBatch batch;
  ConstMatrix mask;
  int64_t share;
  int size;

  SLANTILE_DEVICE void run() const { zero_padding<kWarps>(batch, mask, share, size, warp_index()); }
};

struct Noise {
  static constexpr int kMostThreads = 256;
  static constexpr int kResidentBlocks = 6;

  std::byte* data;
  int64_t count;
  DType dtype;

  SLANTILE_DEVICE void run() const {
    for (int64_t i = block_index() * kMostThreads + thread_index(); i < count;
         i += block_count() * kMostThreads) {
      uint32_t bits = static_cast<uint32_t>(i) * 0x9e3779b1U;
      bits = (bits ^ bits >> 15) * 0x85ebca6bU;
      store_value(dtype, data + i * operand_size(dtype),
                  float_of((bits & 0x807fffffU) | 0x3f000000U));
    }
  }
};

}  // namespace

void upload_entries(const Device& device, Entry* to, int64_t count,
                    FunctionRef<Entry(int64_t)> entry) {
  for (int64_t first = 0; first < count; first += UploadEntries::kMost) {
    UploadEntries upload{to + first, smaller(UploadEntries::kMost, count - first), {}};
    for (int64_t i = 0; i < upload.count; ++i) upload.entries[i] = entry(first + i);
    launch_pieces(device, 1, 0, upload);
  }
}

void list_valid_rows(const Device& device, const ConstMatrix& mask, const ValidRows& to) {
  launch_pieces(device, mask.rows, kAcrossBlockBytes, ListValidRows{mask, to});
}

void zero_invalid(const Device& device, const GemmBatch& batch, const ConstMatrix& mask,
                  int64_t most_rows, DType out_type) {
  const int64_t blocks = device.gpu().resident_blocks(0, ZeroInvalid::kResidentBlocks);
  const int64_t share = padding_share(batch, most_rows, blocks, ZeroInvalid::kWarps);
  launch_pieces(device, outputs_of(batch) * share, 0,
                ZeroInvalid{batch, mask, share, operand_size(out_type)});
}

void fill_with_noise(const Device& device, std::byte* data, int64_t bytes, DType dtype) {
  const int64_t count = bytes / operand_size(dtype);
  launch_pieces(device, ceil_div(count, Noise::kMostThreads), 0, Noise{data, count, dtype});
}

}  // namespace slantile::cuda
