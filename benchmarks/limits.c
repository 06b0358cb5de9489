// One thread's share of the two limits: reading memory, and float32 multiply-adds.
#include <stddef.h>

#ifdef __AVX512F__
enum { WIDTH = 64 };
#elif defined(__AVX2__)
enum { WIDTH = 32 };
#else
enum { WIDTH = 16 };
#endif
enum { CHAINS = 12, LINE = 64, NEAR = 1024, FAR = 4096 };
typedef float Floats __attribute__((vector_size(WIDTH)));
typedef int Ints __attribute__((vector_size(WIDTH)));

// Reads `size` bytes as `streams` runs side by side.
int read_memory(const char *start, size_t size, size_t streams, int into_first_level) {
  Ints seen = {0};
  size_t run = size / streams;
  for (size_t at = 0; at < run; at += LINE)
    for (const char *line = start + at; line < start + size; line += run) {
      into_first_level ? __builtin_prefetch(line + NEAR, 0, 3) : __builtin_prefetch(line + FAR, 0, 2);
      for (int i = 0; i < LINE / WIDTH; i++) seen ^= ((const Ints *)line)[i];
    }
  return seen[0] ^ seen[1];
}

// Returns how many operations it did.
double multiply_add(size_t rounds, float factor) {
  Floats sums[CHAINS], total = {0};
  for (int i = 0; i < CHAINS; i++) sums[i] = total + (float)i;
  for (size_t round = 0; round < rounds; round++)
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
  for (int i = 0; i < CHAINS; i++) total += sums[i];
  return total[0] < 0 ? 0 : 2.0 * rounds * CHAINS * WIDTH / sizeof(float);
}
