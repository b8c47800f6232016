// An MLP with its tokens and its hidden channels split among ranks: mpirun -n 2 mpi_mlp
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "slantile/mpi.hpp"
#include "slantile/slantile.hpp"

namespace st = slantile;

namespace {

constexpr int64_t kTokens = 1001;
constexpr int64_t kWidth = 256;
constexpr int64_t kChannels = 1030;

/// A matrix of small integers, so that every sum is exact in any order.
class Array {
 public:
  Array(int64_t rows, int64_t cols)
      : values_(static_cast<size_t>(rows * cols)),
        view_(st::Matrix::row_major(values_.data(), st::DType::f32, rows, cols)) {
    for (size_t at = 0; at < values_.size(); ++at) values_[at] = static_cast<float>(at % 7) - 3;
  }

  void relu() {
    for (float& value : values_) value = std::max(value, 0.0F);
  }

  [[nodiscard]] const st::Matrix& view() const { return view_; }
  [[nodiscard]] const std::vector<float>& values() const { return values_; }

 private:
  std::vector<float> values_;
  st::Matrix view_;
};

/// The part of `total` rows or columns that belongs to this rank.
struct Shard {
  Shard(int64_t total, const st::dist::Group& group)
      : count(st::dist::block_rows(total, group.rank(), group.size())) {
    for (int rank = 0; rank < group.rank(); ++rank) {
      first += st::dist::block_rows(total, rank, group.size());
    }
  }

  int64_t first = 0;
  int64_t count;
};

bool run() {
  st::dist::Group group = st::dist::mpi_group(MPI_COMM_WORLD);
  const Shard tokens(kTokens, group);
  const Shard channels(kChannels, group);
  const Array x(kTokens, kWidth);
  const Array up(kWidth, kChannels);
  const Array down(kChannels, kWidth);

  Array hidden(kTokens, channels.count);
  const Array y(tokens.count, kWidth);
  st::dist::all_gather_matmul(x.view().block(tokens.first, 0, tokens.count, kWidth),
                              up.view().block(0, channels.first, kWidth, channels.count),
                              hidden.view(), group, {.chunks = 4});
  hidden.relu();
  st::dist::matmul_reduce_scatter(hidden.view(),
                                  down.view().block(channels.first, 0, channels.count, kWidth),
                                  y.view(), group, {.common = {.chunks = 4}});

  // The reference sends the same tokens through the unsplit MLP.
  Array all_hidden(tokens.count, kChannels);
  const Array expected(tokens.count, kWidth);
  st::matmul(x.view().block(tokens.first, 0, tokens.count, kWidth), up.view(), all_hidden.view());
  all_hidden.relu();
  st::matmul(all_hidden.view(), down.view(), expected.view());

  const bool right = y.values() == expected.values();
  std::cout << "rank " + std::to_string(group.rank()) + ": " + std::to_string(tokens.count) +
                   (right ? " tokens match the whole MLP\n" : " tokens are WRONG\n");
  return right;
}

}  // namespace

int main(int argc, char** argv) {
  // A lower thread level gives the same results, but little communication is then overlapped.
  int provided = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  bool right = false;
  try {
    right = run();
  } catch (const st::Error& error) {
    std::cerr << error.what() << '\n';
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  MPI_Finalize();
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
