// Each rank multiplies its own rows while the next rank's arrive, and so on round the ring. In any
// one round every rank sends to a different peer, so no link is asked for twice.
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
    ops::check_no_overlap(gathered, {{"a", a}, {"b", b}, {"bias", bias}});
  }
  ops::check_no_overlap(outputs.out, {{"a", a}, {"b", b}, {"bias", bias}, {"gathered", gathered}});
}

/// Brings every rank's rows into `all`, a piece in each round.
class Gather {
 public:
  Gather(Call& call, const BlockChunks& chunks, const Matrix& all)
      : call_(call), chunks_(chunks), all_(all) {}

  /// Has the first `count` pieces under way, of which this rank's own block is the first.
  void request(int64_t count) {
    while (std::ssize(tickets_) < count) {
      const int64_t round = std::ssize(tickets_) - 1;
      const int64_t distance = 1 + round / chunks_.pieces_per_block();
      const int64_t index = round % chunks_.pieces_per_block();
      const int rank = call_.rank();
      call_.receive(chunks_.ring(rank + distance),
                    rows_of(all_, chunks_.piece(rank + distance, index)));
      call_.send(chunks_.ring(rank - distance), rows_of(all_, chunks_.piece(rank, index)));
      // MPI's acknowledgements queue behind data, so pieces that left together would all end last.
      tickets_.push_back(call_.start(index >= 2 ? tickets_[tickets_.size() - 2] : 0));
    }
  }

  void wait(int64_t count) { call_.wait(tickets_[static_cast<size_t>(count - 1)]); }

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
  const auto describe = [&] {
    Terms terms = call.describe(Collective::all_gather, a, b);
    if (known) {
      check_outputs(a, b, *known, options, known->out.rows);
      terms.out_rows = known->out.rows;
    }
    return terms;
  };
  std::vector<int64_t> shards;
  int64_t rows = 0;
  for (const Terms& terms : call.agree(describe)) rows += shards.emplace_back(terms.m);

  const bool alone = call.ranks() == 1;
  const BlockChunks chunks(shards, call.chunks(rows));
  const Matrix all = Matrix::row_major(call.workspace(alone ? 0 : rows, a.cols, size_of(a.dtype)),
                                       a.dtype, rows, a.cols);
  const ConstMatrix source = alone ? a : all;
  std::vector<Range> pieces = chunks.remote_pieces(call.rank());
  pieces.insert(pieces.begin(), chunks.block(call.rank()));
  const std::vector<Step> steps = chunks.steps(pieces);
  if (!alone) call.copy(a, rows_of(all, pieces.front()));

  // Asking for everything at once would share the link among all peers, and delay the first.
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
  for (const Step& step : steps) {
    gather.request(wanted_during(step));
    gather.wait(step.pieces_done);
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
