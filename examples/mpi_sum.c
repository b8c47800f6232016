/* A product whose K is split among ranks: mpirun -n 2 mpi_sum */
#include <slantile/mpi_group.h>
#include <stdio.h>

enum { ROWS = 300, DEPTH = 4, COLS = 200 };

static float a[ROWS][DEPTH], b[DEPTH][COLS], out[ROWS][COLS];

static void check(slantile_status status) {
  if (status == SLANTILE_OK) return;
  fprintf(stderr, "%s\n", slantile_last_error());
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

int main(int argc, char** argv) {
  int provided = 0, rank = 0, ranks = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &provided);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  for (int i = 0; i < ROWS; ++i) a[i][rank % DEPTH] = (float)(i * (rank + 1));
  for (int j = 0; j < COLS; ++j) b[rank % DEPTH][j] = (float)j;

  slantile_group* group = NULL;
  check(slantile_mpi_group_create(MPI_COMM_WORLD, &group));
  const slantile_dist_options options = {.chunks = 4};
  check(slantile_matmul_all_reduce(group, slantile_row_major(a, SLANTILE_F32, ROWS, DEPTH, DEPTH),
                                   slantile_row_major(b, SLANTILE_F32, DEPTH, COLS, COLS),
                                   slantile_row_major(out, SLANTILE_F32, ROWS, COLS, COLS),
                                   &options));
  slantile_group_destroy(group);
  MPI_Finalize();

  const int weight = ranks * (ranks + 1) / 2;
  int wrong = 0;
  for (int i = 0; i < ROWS; ++i) {
    for (int j = 0; j < COLS; ++j) wrong += out[i][j] != (float)(i * j * weight);
  }
  printf("rank %d: %d wrong sums\n", rank, wrong);
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
