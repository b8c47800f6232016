/* A program written for any BLAS. Its argument names an awkward moment at which it multiplies. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

void cblas_sgemm(int layout, int trans_a, int trans_b, int m, int n, int k, float alpha,
                 const float* a, int lda, const float* b, int ldb, float beta, float* c, int ldc);

enum { SIZE = 200 };

static float ones[SIZE * SIZE];

static void multiply(void) {
  static __thread float c[SIZE * SIZE];
  memset(c, 0, sizeof c);
  cblas_sgemm(101, 111, 111, SIZE, SIZE, SIZE, 1, ones, SIZE, ones, SIZE, 0, c, SIZE);
  int right = 1;
  for (int i = 0; i < SIZE * SIZE; ++i) right = right && c[i] == SIZE;
  if (write(1, right ? "right\n" : "wrong\n", 6) != 6) abort();
}

static void multiply_again(void* unused) {
  (void)unused;
  multiply();
}

static void* multiply_now_and_at_the_end(void* key) {
  multiply();
  pthread_setspecific(*(pthread_key_t*)key, key);
  return NULL;
}

int main(int argc, char** argv) {
  const char* moment = argc > 1 ? argv[1] : "";
  for (int i = 0; i < SIZE * SIZE; ++i) ones[i] = 1;
  if (strcmp(moment, "exit") == 0) {
    atexit(multiply);
  } else if (strcmp(moment, "thread-end") == 0) {
    pthread_key_t key;
    pthread_t thread;
    pthread_key_create(&key, multiply_again);
    pthread_create(&thread, NULL, multiply_now_and_at_the_end, &key);
    return pthread_join(thread, NULL);
  } else if (strcmp(moment, "fork") == 0) {
    multiply();
    if (fork() != 0) return wait(NULL) < 0;
  } else if (strcmp(moment, "no-memory") == 0) {
    const struct rlimit none = {0, 0};
    setrlimit(RLIMIT_AS, &none);
    multiply();
  }
  multiply();
  return 0;
}
