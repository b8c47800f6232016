#include "ops/checks/problem.hpp"

#include "ops/checks/quant.hpp"
#include "ops/checks/views.hpp"

namespace slantile::ops {

Problem checked_problem(const Problem& problem) {
  check_size("m", problem.m);
  check_size("k", problem.k);
  check_size("n", problem.n);
  check_size("batch", problem.batch);
  if (is_quantized(problem.op)) {
    if (problem.op == Operator::quant_matmul && problem.batch != 1) {
      fail_value("batch is ", problem.batch, "; expected 1 for quant_matmul");
    }
    check_format_pair("a_format", problem.a_format, "b_format", problem.b_format);
    check_exact_depth("a", problem.k, problem.a_format, problem.b_format);
    return quant_problem(problem.m, problem.k, problem.n, problem.a_format, problem.b_format,
                         problem.b_layout == Layout::nz, problem.op, problem.batch);
  }
  check_operand_type("dtype", problem.dtype);
  check_operand_type("b_dtype", problem.b_dtype.value_or(problem.dtype));
  check_type_pair(problem.dtype, problem.b_dtype.value_or(problem.dtype));
  return problem;
}

}  // namespace slantile::ops
