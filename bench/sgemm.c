/* Times cblas_sgemm on square matrices, in whichever BLAS is linked or preloaded. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

void cblas_sgemm(int layout, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc);

enum { LARGEST = 1024, ROUNDS = 5, COL_MAJOR = 102, NO_TRANS = 111 };

static float a[LARGEST * LARGEST], b[LARGEST * LARGEST], c[LARGEST * LARGEST];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double gflops(int n) {
  const double start = now();
  double calls = 0;
  for (; now() - start < 0.1; ++calls) {
    cblas_sgemm(COL_MAJOR, NO_TRANS, NO_TRANS, n, n, n, 1, a, n, b, n, 0, c, n);
  }
  return 2e-9 * n * n * n * calls / (now() - start);
}

static int ascending(const void* x, const void* y) {
  return (*(const double*)x > *(const double*)y) - (*(const double*)x < *(const double*)y);
}

int main(void) {
  for (int i = 0; i < LARGEST * LARGEST; ++i) {
    a[i] = (float)rand() / (float)RAND_MAX - 0.5F;
    b[i] = (float)rand() / (float)RAND_MAX - 0.5F;
  }
  for (int n = 4; n <= LARGEST; n *= 4) {
    double rates[ROUNDS];
    for (int round = 0; round < ROUNDS; ++round) rates[round] = gflops(n);
    qsort(rates, ROUNDS, sizeof rates[0], ascending);
    printf("%4d: %.3g GFLOP/s\n", n, rates[ROUNDS / 2]);
  }
  return 0;
}
