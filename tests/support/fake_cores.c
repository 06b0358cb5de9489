// Makes a process believe that it has FAKE_CORES cores, so that MAX starts that many threads.
// For correctness, not speed.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int cores(void) { return atoi(getenv("FAKE_CORES")); }

int sched_getaffinity(pid_t process, size_t size, cpu_set_t *set) {
  memset(set, 0, size);
  for (int core = 0; core < cores(); core++) CPU_SET_S(core, size, set);
  return 0;
}

int sched_setaffinity(pid_t process, size_t size, const cpu_set_t *set) { return 0; }
int pthread_setaffinity_np(pthread_t thread, size_t size, const cpu_set_t *set) { return 0; }
int get_nprocs(void) { return cores(); }

long sysconf(int name) {
  if (name == _SC_NPROCESSORS_ONLN || name == _SC_NPROCESSORS_CONF) return cores();
  return ((long (*)(int))dlsym(RTLD_NEXT, "sysconf"))(name);
}
