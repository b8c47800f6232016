/* A linear layer, y = x @ weight.T + bias, with the weight packed once. */
#include <slantile/slantile.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOKENS = 2, INPUTS = 3, OUTPUTS = 2 };

static void check(slantile_status status) {
  if (status == SLANTILE_OK) return;
  fprintf(stderr, "%s\n", slantile_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  const float x[TOKENS][INPUTS] = {{1, 2, 3}, {4, 5, 6}};
  const float weight[OUTPUTS][INPUTS] = {{1, 0, -1}, {2, 2, 2}};
  const float biases[OUTPUTS] = {10, 20};
  float y[TOKENS][OUTPUTS];

  slantile_matrix packed;
  check(slantile_pack(slantile_col_major(weight, SLANTILE_F32, INPUTS, OUTPUTS, INPUTS), &packed));
  const slantile_vector bias = slantile_contiguous(biases, SLANTILE_F32, OUTPUTS);
  check(slantile_matmul(NULL, slantile_row_major(x, SLANTILE_F32, TOKENS, INPUTS, INPUTS), packed,
                        slantile_row_major(y, SLANTILE_F32, TOKENS, OUTPUTS, OUTPUTS), &bias, 1, 0,
                        NULL));
  slantile_free(packed.data);

  slantile_info info;
  check(slantile_get_info(&info));
  printf("on %s:\n%g %g\n%g %g\n", info.isa, y[0][0], y[0][1], y[1][0], y[1][1]);
  return y[0][0] == 8 && y[0][1] == 32 && y[1][0] == 8 && y[1][1] == 50 ? EXIT_SUCCESS
                                                                        : EXIT_FAILURE;
}
