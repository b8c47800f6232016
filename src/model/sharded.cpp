#include "model/sharded.hpp"

#include "cpu/gemm/block.hpp"
#include "format/floats.hpp"

namespace slantile::model {

std::byte* Sharded::take(cpu::Carver& memory, int64_t rows, int64_t values) {
  // A padded row is up to two vectors longer, and kernels may read a vector past the last.
  return memory.take<std::byte>((values + (2 * rows + 1) * kBlockWidth) * F32::kSize);
}

Matrix Sharded::part(int64_t rank) const {
  const Range cols = shares_.of(rank);
  return Matrix::row_major(memory_ + rows_ * cols.begin * F32::kSize, DType::f32, rows_,
                           cols.size(),
                           shares_.ranks == 1 ? cpu::padded_stride(cols.size()) : cols.size());
}

int64_t Sharded::start_gather(dist::Call& call) const {
  const int rank = call.rank();
  const int ranks = call.ranks();
  // Each rank starts with a different peer, so that their messages do not compete for one link.
  for (int distance = 1; distance < ranks; ++distance) {
    call.receive((rank + distance) % ranks, part((rank + distance) % ranks));
    call.send((rank + ranks - distance) % ranks, part(rank));
  }
  return call.start();
}

void Sharded::copy(const cpu::Isa& isa, Range rows, const Matrix& to) const {
  for_each_part(rows, to, [&](const ConstMatrix& from, const Matrix& into) {
    isa.rowwise->activate(Activation::none, from, nullptr, into);
  });
}

}  // namespace slantile::model
