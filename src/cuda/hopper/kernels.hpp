// The kernels for compute capability 9.0. They give the general kernels' bits, and take only
// operands that TMA can describe.
#pragma once

#include "cuda/quant/quant.hpp"

namespace slantile::cuda {

bool can_run_hopper(const Gpu& gpu);

/// The outputs that a block draws, or a cluster of blocks.
struct HopperTile {
  int rows;
  int cols;
  int groups;  ///< the warp groups of a block that multiply; one more loads
  int stages;
  int blocks = 1;
  int steps = 1;  ///< of K in a stage

  [[nodiscard]] constexpr int threads() const { return 128 * (groups + 1); }
  [[nodiscard]] constexpr int resident_blocks() const { return groups == 1 ? 2 : 1; }
};

inline constexpr HopperTile kHopperTiles[]{
    {256, 256, 2, 4, 2}, {128, 256, 2, 4}, {128, 128, 2, 6}, {64, 128, 1, 4}, {64, 64, 1, 6}};

/// For a call that `suits_hopper`. `tiles` is at least the number of valid tiles.
void launch_hopper_gemm(const Device& device, const Plan& plan, int64_t tiles, DType dtype,
                        const GemmBatch& batch, const Epilogue& epilogue, bool zeros_padding);

inline constexpr HopperTile kHopperQuantTiles[]{{128, 256, 2, 5},
                                                {128, 128, 2, 6},
                                                {64, 128, 2, 6, 1, 2},
                                                {64, 64, 1, 4, 1, 2},
                                                {16, 64, 1, 4, 1, 4}};

bool suits_hopper(FormatPair formats, const QuantRows& x, const QuantRows& w, const Matrix& out);

void launch_hopper_quant_matmul(const Device& device, const Plan& plan, QuantFormat x_format,
                                const QuantRows& x, const QuantRows& w, const Matrix& out,
                                const ConstVector& bias);

bool suits_hopper(const FlatTokens& x, const ConstMatrix& p2, const Quantized& out);

void launch_hopper_flat_quant(const Device& device, const FlatTokens& x, const ConstMatrix& p1,
                              const ConstMatrix& p2, const Quantized& out, float clip_ratio);

}  // namespace slantile::cuda
