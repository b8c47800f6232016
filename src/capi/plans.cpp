// Plans, tuning and settings.
#include <algorithm>

#include "base/per_thread.hpp"
#include "capi/arguments.hpp"
#include "capi/status.hpp"
#include "slantile/runtime.hpp"

using namespace slantile;
using namespace slantile::capi;

namespace {

/// Converts only the fields that the problem's operator reads, since the others may be unset.
Problem problem_of(const slantile_problem& p) {
  Problem problem{.m = p.m,
                  .k = p.k,
                  .n = p.n,
                  .b_layout = enumerator("problem", ".b_layout", p.b_layout, Layout::strided),
                  .op = enumerator("problem", ".op", p.op, Operator::grouped_quant_matmul),
                  .batch = p.batch != 0 ? p.batch : 1};
  if (is_quantized(problem.op)) {
    problem.a_format = format_of("problem", p.a_format, ".a_format");
    problem.b_format = format_of("problem", p.b_format, ".b_format");
  } else {
    problem.dtype = dtype_of("a", p.dtype);
    problem.b_dtype = dtype_of("b", p.b_dtype != 0 ? p.b_dtype : p.dtype);
    problem.a_layout = enumerator("problem", ".a_layout", p.a_layout, Layout::strided);
  }
  return problem;
}

slantile_plan to_c(const Plan& plan) {
  return {.kernel = static_cast<int>(plan.kernel),
          .tile_m = plan.tile_m,
          .tile_n = plan.tile_n,
          .block_m = plan.block_m,
          .block_n = plan.block_n,
          .block_k = plan.block_k,
          .order = static_cast<int>(plan.order),
          .group = plan.group,
          .threads = plan.threads,
          .scratch_bytes = plan.scratch_bytes,
          .tuned = plan.tuned ? 1 : 0};
}

}  // namespace

slantile_status slantile_get_plan(const slantile_stream* stream, slantile_problem problem,
                                  slantile_plan* plan) {
  return guarded([&] {
    const Problem p = problem_of(problem);
    required("plan", plan) = to_c(stream ? cuda::plan(on(stream), p) : slantile::plan(p));
  });
}

slantile_status slantile_candidates(const slantile_stream* stream, slantile_problem problem,
                                    slantile_plan* plans, int64_t capacity, int64_t* count) {
  return guarded([&] {
    if (capacity < 0) fail_value("capacity is ", capacity, "; expected 0 or more");
    if (capacity > 0) required("plans", plans);
    const Problem p = problem_of(problem);
    const std::vector<Plan> all = stream ? cuda::candidates(on(stream), p) : candidates(p);
    required("count", count) = std::ssize(all);
    std::transform(all.begin(), all.begin() + std::min(capacity, *count), plans, to_c);
  });
}

slantile_status slantile_tune(const slantile_stream* stream, slantile_problem problem,
                              slantile_on_trial* on_trial, void* context, slantile_plan* best) {
  return guarded([&] {
    const auto report = [&](const Trial& trial) {
      const slantile_trial told{to_c(trial.plan), trial.seconds, trial.done, trial.total};
      if (on_trial != nullptr && on_trial(context, &told) != 0) throw Stopped{};
    };
    const Problem p = problem_of(problem);
    const Plan found = stream ? cuda::tune(on(stream), p, report) : tune(p, report);
    if (best != nullptr) *best = to_c(found);
  });
}

slantile_status slantile_tile_order(int64_t rows, int64_t cols, int order, int64_t group,
                                    int64_t* turns) {
  return guarded([&] {
    if (rows > 0 && cols > 0) required("turns", turns);
    const auto all =
        tile_order(rows, cols, enumerator("order", "", order, TileOrder::diagonal), group);
    std::copy(all.begin(), all.end(), turns);
  });
}

slantile_status slantile_get_info(slantile_info* info) {
  return guarded([&] {
    slantile_info& result = required("info", info);
    struct Kept {
      Info info;
      std::string isas;
    };
    auto& [found, isas] = per_thread<Kept>();
    found = slantile::info();
    isas.clear();
    for (const std::string& isa : found.isas) isas.append(isas.empty() ? "" : ",").append(isa);
    result = {.version = found.version.c_str(),
              .cpu = found.cpu.c_str(),
              .isa = found.isa.c_str(),
              .isas = isas.c_str(),
              .cache_dir = found.cache_dir.c_str(),
              .threads = found.threads,
              .cuda = found.cuda ? 1 : 0,
              .l1_bytes = found.l1_bytes,
              .l2_bytes = found.l2_bytes,
              .l3_bytes = found.l3_bytes};
  });
}

slantile_status slantile_get_num_threads(int64_t* count) {
  return guarded([&] { required("count", count) = get_num_threads(); });
}

slantile_status slantile_set_num_threads(int64_t count) {
  return guarded([&] { set_num_threads(count); });
}

slantile_status slantile_set_isa(const char* name) {
  return guarded([&] { set_isa(&required("name", name)); });
}
