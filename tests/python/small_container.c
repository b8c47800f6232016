/* Preloaded, it shows a process 64 CPUs, and the cgroup files under $CONTAINER_ROOT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int omp_get_num_procs(void) { return 64; }

FILE* fopen64(const char* path, const char* mode) {
  char moved[4096];
  if (strcmp(path, "/proc/self/cgroup") == 0 || strstr(path, "/sys/fs/cgroup") == path) {
    snprintf(moved, sizeof moved, "%s%s", getenv("CONTAINER_ROOT"), path);
    path = moved;
  }
  FILE* (*real)(const char*, const char*) = dlsym(RTLD_NEXT, "fopen64");
  return real(path, mode);
}
