// all_gather_matmul. Each rank multiplies its own rows while the next rank's rows arrive, and so on
// around the ring of ranks. Within a round every rank sends to a different peer, so no two messages
// compete for a link.
#include <algorithm>

#include "dist/call.hpp"
#include "ops/checks/aliasing.hpp"
#include "ops/checks/views.hpp"
#include "schedule/chunks.hpp"

namespace slantile::dist {
namespace {

void check_outputs(const ConstMatrix& a, const ConstMatrix& b, const GatherOutputs& outputs,
                   const Options& options, int64_t rows) {
  const ConstMatrix bias = ops::as_row(options.bias.value_or(ConstVector{}));
  const Matrix gathered = outputs.gathered.value_or(Matrix{});
  ops::check_output("out", outputs.out);
  ops::check_product_shapes({.rows = rows, .cols = a.cols}, b, outputs.out);
  if (outputs.gathered) {
    ops::check_output("gathered", gathered);
    if (gathered.dtype != a.dtype) {
      fail_type("gathered is ", name_of(gathered.dtype), "; expected ", name_of(a.dtype));
    }
    if (gathered.rows != rows || gathered.cols != a.cols) {
      fail_value("gathered is ", ops::shape_of(gathered), "; expected [", rows, ", ", a.cols, "]");
    }
    ops::check_no_aliasing(gathered, {{"a", a}, {"b", b}, {"bias", bias}});
  }
  ops::check_no_aliasing(outputs.out, {{"a", a}, {"b", b}, {"bias", bias}, {"gathered", gathered}});
}

/// Gathers every rank's rows into `all`, one piece in each round.
class Gather {
 public:
  Gather(Call& call, const BlockChunks& chunks, const Matrix& all)
      : call_(call), chunks_(chunks), all_(all) {}

  /// Starts the transfers of the first `count` pieces. Piece 0 is this rank's own block.
  void request(int64_t count) {
    while (std::ssize(tickets_) < count) {
      const int64_t round = std::ssize(tickets_) - 1;
      const int64_t distance = 1 + round / chunks_.pieces_per_block();
      const int64_t index = round % chunks_.pieces_per_block();
      const int rank = call_.rank();
      call_.receive(chunks_.ring(rank + distance),
                    rows_of(all_, chunks_.piece(rank + distance, index)));
      call_.send(chunks_.ring(rank - distance), rows_of(all_, chunks_.piece(rank, index)));
      // At most two pieces of a block are in flight. MPI's acknowledgements queue behind data, so
      // pieces that were sent together would all complete only with the last of them.
      tickets_.push_back(call_.start(index >= 2 ? tickets_[tickets_.size() - 2] : 0));
    }
  }

  void wait(int64_t count) { call_.wait(tickets_[static_cast<size_t>(count - 1)]); }

  [[nodiscard]] bool has_arrived(int64_t count) const {
    return count <= std::ssize(tickets_) &&
           call_.is_complete(tickets_[static_cast<size_t>(count - 1)]);
  }

 private:
  Call& call_;
  const BlockChunks& chunks_;
  Matrix all_;
  std::vector<int64_t> tickets_{0};
};

void gather_and_multiply(const ConstMatrix& a, const ConstMatrix& b,
                         FunctionRef<GatherOutputs(int64_t)> make_outputs,
                         const std::optional<GatherOutputs>& known, Group& group,
                         const Options& options) {
  Call call(group, options);
  const auto make_header = [&] {
    CallHeader header = call.common_header(Collective::all_gather, a, b);
    if (known) {
      check_outputs(a, b, *known, options, known->out.rows);
      header.out_rows = known->out.rows;
    }
    return header;
  };
  std::vector<int64_t> shards;
  int64_t rows = 0;
  for (const CallHeader& header : call.exchange_headers(make_header))
    rows += shards.emplace_back(header.m);

  const bool alone = call.ranks() == 1;
  const BlockChunks chunks(shards, call.chunks(rows, a.cols * size_of(a.dtype)));
  const Matrix all = Matrix::row_major(call.workspace(alone ? 0 : rows, a.cols, size_of(a.dtype)),
                                       a.dtype, rows, a.cols);
  const ConstMatrix source = alone ? a : all;
  std::vector<Range> pieces = chunks.remote_pieces(call.rank());
  pieces.insert(pieces.begin(), chunks.block(call.rank()));
  const std::vector<Step> steps = chunks.steps(pieces);
  if (!alone) call.copy(a, rows_of(all, pieces.front()));

  // Requests run only a little ahead of the products. If all pieces were requested at once, they
  // would share the link, and the piece that is needed first would arrive late.
  const auto wanted_during = [&](const Step& step) {
    const int64_t ahead =
        std::max(chunks.pieces_per_block(), std::ssize(pieces) / std::ssize(steps));
    return smaller(step.pieces_done + 2 * ahead, std::ssize(pieces));
  };
  Gather gather(call, chunks, all);
  gather.request(wanted_during(steps.front()));

  GatherOutputs outputs;
  try {
    outputs = make_outputs(rows);
    check_outputs(a, b, outputs, options, rows);
  } catch (...) {
    gather.request(std::ssize(pieces));
    call.finish();
    throw;
  }

  call.prepare(b, std::ssize(steps));
  for (auto next = steps.begin(); next != steps.end();) {
    Step step = *next++;
    gather.request(wanted_during(step));
    gather.wait(step.pieces_done);
    // Adjacent rows that have arrived too join this product, since each product reads all of `b`.
    for (; next != steps.end() && next->rows.begin == step.rows.end &&
           gather.has_arrived(next->pieces_done);
         ++next) {
      step = {{step.rows.begin, next->rows.end}, next->pieces_done};
    }
    gather.request(wanted_during(step));
    call.multiply(source, step.rows, options.bias, rows_of(outputs.out, step.rows));
  }
  if (outputs.gathered) call.copy(source, *outputs.gathered);
  call.finish();
}

}  // namespace

void all_gather_matmul(const ConstMatrix& a, const ConstMatrix& b, const GatherOutputs& outputs,
                       Group& group, const Options& options) {
  reporting_bad_alloc([&] {
    gather_and_multiply(
        a, b, [&](int64_t /*rows*/) { return outputs; }, outputs, group, options);
  });
}

void all_gather_matmul(const ConstMatrix& a, const ConstMatrix& b,
                       const std::function<GatherOutputs(int64_t)>& make_outputs, Group& group,
                       const Options& options, const std::optional<Matrix>& known_out) {
  std::optional<GatherOutputs> known;
  if (known_out) known = {*known_out, std::nullopt};
  reporting_bad_alloc([&] { gather_and_multiply(a, b, make_outputs, known, group, options); });
}

}  // namespace slantile::dist
