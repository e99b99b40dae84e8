/* Broadcasts and reductions of any length among all members of a Ring, in pieces that stay in the cache. */
#pragma once
#include "kernels.h"
#include "ring.h"

/* One run of memory in an array of them, which stands for their bytes end to end. */
typedef struct {
    char *data;
    size_t end; /* the bytes of this span and of all before it */
} Span;

typedef struct {
    const Span *spans;
    size_t count;
} Spans;

typedef struct {
    Combine *combine;
    Spans share, total; /* of equal length, and either the same memory or apart. Only receivers have a total. */
    double scale;       /* of this member's share */
    int divisor;
    int receiver; /* or EVERYONE, this member included */
    bool is_cold; /* the total is to be written past the cache */
} Reduction;

/* The part of the ring buffer that streams go round in. */
static inline size_t stream_window(const Ring *ring) { return 4 * ring->piece; }

bool stream_broadcast(Ring *ring, int root, char *data, size_t nbytes, bool is_cold);
/* `terms` is scratch space, with one for each member. */
bool stream_reduce(Ring *ring, const Reduction *reduction, Term *terms);
