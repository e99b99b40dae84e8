/* Ordered messages between the members of a channel, who are ranks of one host.
 *
 * Each member has a region of shared memory: a queue of message headers for each reader, and one ring buffer for the
 * bodies. So a body is written once for any number of readers. A reader counts the messages that it is done with,
 * which gives their room back. One thread at a time uses a Ring.
 *
 * A function that can wait returns NULL or false if one of the `ring_on_` callbacks has given up.
 */
#pragma once
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EVERYONE (-1) /* in place of a member: all but this one */
#define NOBODY (-2)

typedef enum {
    FRAME, /* a short message, or a part of one */
    CHUNK, /* tensors' bytes, whose length the reader knows */
    OFFER, /* opens a call of the fast path. A reader that wants a frame passes over it. */
} Kind;

/* What a reader sees. `body` can be read until `ring_release`. */
typedef struct {
    Kind kind;
    uint64_t tag; /* the writer's word to the reader */
    size_t nbytes;
    const char *body;
} Message;

typedef struct Peer Peer;

typedef struct {
    int member, members;
    size_t capacity;      /* of each ring buffer */
    size_t piece;         /* the length of a stream's messages, which is at most a quarter of the capacity */
    Peer *peers;          /* by member, with this one */
    uint64_t start, head; /* of the latest body. Positions count on through the laps. */
    uint64_t moved;       /* bytes sent and received */
    bool has_progressed;  /* a chunk has moved since this was last cleared */
    atomic_bool is_woken; /* by `ring_wake` */
    int64_t yields_from;  /* until then, yielding the core is known to cost too much */
    int64_t attended_at;  /* when a stream last looked for signals */
} Ring;

/* A region starts as zeros, at the start of a page. `capacity` is a multiple of the cache line. */
size_t ring_region_bytes(int members, size_t capacity);
bool ring_open(Ring *ring, char *const *regions, int members, int member, size_t capacity, size_t piece);
void ring_close(Ring *ring);

/* A short message is coming: start to take the cache lines that it will be written to back from their readers. */
void ring_prepare(const Ring *ring);
/* Room for a body in the first `window` bytes of the buffer, where a small window stays in the cache. */
char *ring_reserve(Ring *ring, size_t nbytes, size_t window);
/* Send the body that was last reserved, or, to another reader, send it again. */
bool ring_post(Ring *ring, int reader, Kind kind, uint64_t tag, size_t nbytes);
/* Reserve, copy and post. */
bool ring_send(Ring *ring, int reader, Kind kind, uint64_t tag, const char *body, size_t nbytes, size_t window);

/* Wait for a writer's oldest message, and leave it in its queue. */
bool ring_peek(Ring *ring, int writer, Message *message);
/* The same for a chunk of this length, which must come next. */
bool ring_peek_chunk(Ring *ring, int writer, size_t nbytes, Message *message);
void ring_release(Ring *ring, int writer);

/* Between the pieces of a stream, which may go on for long with no wait. */
bool ring_attend(Ring *ring);
/* From any thread: make a sleeping wait tick now. */
void ring_wake(Ring *ring);
/* From any thread: the nanoseconds that `ring_peek` has waited for a writer since this was last called. A wait counts
 * once it is over, and not at all if it was no delay. */
int64_t ring_take_wait(Ring *ring, int writer);
int64_t now_ns(void);

/* The program provides these. Each returns whether to go on. */
bool ring_on_delay(Ring *ring);              /* this is going to take more than microseconds */
bool ring_on_tick(Ring *ring, int awaited);  /* every 50 ms, or at a signal. `awaited` may be NOBODY. */
bool ring_on_damage(Ring *ring, int writer); /* a message makes no sense. It returns false. */
