#include "dist/call_header.hpp"

#include <array>

#include "base/fail.hpp"

namespace slantile::dist {
namespace {

std::string_view name_of(Collective collective) {
  constexpr std::array kNames{"all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce",
                              "forward"};
  return kNames.at(static_cast<size_t>(collective));
}

template <class Field, class Show>
void expect_same(std::span<const CallHeader> ranks, const char* what, Field CallHeader::*field,
                 const Show& show) {
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    if (ranks[rank].*field == ranks[0].*field) continue;
    throw Error(std::is_same_v<Field, DType> ? Error::Kind::type : Error::Kind::value,
                concat("ranks disagree on ", what, ": ", show(ranks[0].*field), " on rank 0 and ",
                       show(ranks[rank].*field), " on rank ", rank));
  }
}

int64_t total(std::span<const CallHeader> ranks, int64_t CallHeader::*field) {
  int64_t sum = 0;
  for (const CallHeader& header : ranks) sum += header.*field;
  return sum;
}

void check_gathered_rows(std::span<const CallHeader> ranks) {
  const int64_t rows = total(ranks, &CallHeader::m);
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank].out_rows >= 0 && ranks[rank].out_rows != rows) {
      fail_value("on rank ", rank, ", out has ", ranks[rank].out_rows, " rows; expected ", rows,
                 ", the rows of a on all ranks");
    }
  }
}

}  // namespace

void check_headers_match(std::span<const CallHeader> ranks) {
  const auto number = [](int64_t value) { return value; };
  const auto type = [](DType dtype) { return slantile::name_of(dtype); };
  expect_same(ranks, "the operator", &CallHeader::collective,
              [](Collective c) { return name_of(c); });
  expect_same(ranks, "the device", &CallHeader::on_cpu,
              [](bool cpu) { return cpu ? "CPU" : "GPU"; });
  expect_same(ranks, "the type of a", &CallHeader::dtype, type);
  expect_same(ranks, "chunks", &CallHeader::chunks,
              [](int64_t chunks) { return chunks == 0 ? "the default" : concat(chunks); });

  const Collective collective = ranks.front().collective;
  if (collective == Collective::decoder) {
    const auto digest = [](int64_t value) {
      return concat("digest ", static_cast<uint64_t>(value));
    };
    expect_same(ranks, "the model or its dtype", &CallHeader::n, digest);
    expect_same(ranks, "the number of tokens", &CallHeader::m, number);
    return expect_same(ranks, "the sequences' tokens", &CallHeader::k, digest);
  }
  if (collective == Collective::all_gather) {
    expect_same(ranks, "K, the columns of a", &CallHeader::k, number);
    return check_gathered_rows(ranks);
  }
  expect_same(ranks, "M, the rows of a", &CallHeader::m, number);
  expect_same(ranks, "N, the columns of b", &CallHeader::n, number);
  expect_same(ranks, "wire_dtype", &CallHeader::wire_dtype, type);
  expect_same(ranks, "bias, which is added once and must be passed by all", &CallHeader::has_bias,
              [](bool given) { return given ? "given" : "none"; });
  if (collective == Collective::all_reduce) {
    expect_same(ranks, "the type of out", &CallHeader::out_dtype, type);
  } else if (const int64_t rows = total(ranks, &CallHeader::out_rows); rows != ranks.front().m) {
    fail_value("the ranks' blocks have ", rows, " rows in all; expected M = ", ranks.front().m);
  }
}

}  // namespace slantile::dist
