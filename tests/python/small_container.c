/* Preloaded, it shows a process 64 CPUs, and the cgroup files under $CONTAINER_ROOT. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int sched_getaffinity(pid_t process, size_t size, cpu_set_t* cpus) {
  (void)process;
  CPU_ZERO_S(size, cpus);
  for (int cpu = 0; cpu < 64; ++cpu) CPU_SET_S(cpu, size, cpus);
  return 0;
}

FILE* fopen(const char* path, const char* mode) {
  char moved[4096];
  if (strcmp(path, "/proc/self/cgroup") == 0 || strstr(path, "/sys/fs/cgroup") == path) {
    snprintf(moved, sizeof moved, "%s%s", getenv("CONTAINER_ROOT"), path);
    path = moved;
  }
  FILE* (*real)(const char*, const char*) = dlsym(RTLD_NEXT, "fopen64");
  return real(path, mode);
}

/* Which of the two a C++ stream calls depends on how its library was built. */
FILE* fopen64(const char* path, const char* mode) { return fopen(path, mode); }
