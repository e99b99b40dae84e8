/* Copying and combining arrays in memory. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CACHE_LINE 64

static inline uint64_t round_up(uint64_t nbytes, uint64_t unit) { return (nbytes + unit - 1) / unit * unit; }

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* One rank's share of a reduction. Floats are multiplied by `scale` as they are read. */
typedef struct {
    const char *data;
    double scale;
} Term;

/* Combine `count` terms from left to right, and divide floats by `divisor`. The target may be one of the terms. */
typedef void Combine(char *target, const Term *terms, int count, size_t nbytes, int divisor);

typedef struct {
    const char *name; /* such as "float32 sum" */
    Combine *combine;
} Kernel;

extern const Kernel KERNELS[];
extern const int KERNEL_COUNT;

/* memmove. With `past_cache`, the target is too large to stay in the cache, and is not read soon. */
void copy_bytes(char *target, const char *source, size_t nbytes, bool past_cache);
