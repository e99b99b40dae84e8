/* The queues and the ring buffer of ring.h, and how a member waits for another.
 *
 * Ordering: a header's `number` is stored with release after the header and its body, and loaded with acquire before
 * them. `released` hands the memory back in the same way. Nothing else in a region is read without one of the two.
 */
#define _GNU_SOURCE
#include "ring.h"

#include <linux/futex.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

#define QUEUE_LENGTH 128
#define APART 128 /* processors fetch cache lines in pairs */
#define PAGE 4096
#define PREPARED 2048
#define IN_HEADER UINT32_MAX /* in place of an offset */

#define BRIEF_NS 5000  /* a shorter wait is no delay */
#define SPIN_NS 100000 /* longer than a sleeper takes to wake, or two ranks would keep putting each other to sleep */
#define LONG_YIELD_NS 1000000
#define TICK_NS 50000000 /* jobs.TICK */

/* One cache line, which is all that crosses between the cores for a short message. */
typedef struct {
    _Atomic uint32_t number; /* of the message, from 1 */
    uint32_t kind, nbytes, offset;
    uint64_t tag;
    char body[40];
} Header;

/* What a member writes for one other. */
typedef struct {
    _Alignas(APART) _Atomic uint64_t released; /* how many of that one's messages it is done with */
    _Alignas(APART) Header queue[QUEUE_LENGTH];
} Outbox;

typedef struct {
    _Alignas(APART) _Atomic uint32_t sleeps_on; /* a futex: the `event` that the member is asleep for, or 0 */
    _Atomic int cpu;                            /* where it last ran, from 1 */
    Outbox outboxes[];                          /* by member. The ring buffer follows. */
} Region;

/* This member's private record of another. */
struct Peer {
    Region *region;
    char *buffer;
    uint64_t posted, released;        /* messages to it: sent, and known to be done with */
    uint64_t read;                    /* messages from it that this member is done with */
    size_t peeked;                    /* the length of the next of those */
    _Atomic int64_t waited;           /* see `ring_take_wait` */
    uint64_t positions[QUEUE_LENGTH]; /* from where on each message to it may hold the ring buffer */
};

typedef enum { POSTED = 1, RELEASED = 2 } Event;

static size_t buffer_offset(int members) { return round_up(sizeof(Region) + members * sizeof(Outbox), PAGE); }

size_t ring_region_bytes(int members, size_t capacity) { return buffer_offset(members) + round_up(capacity, PAGE); }

bool ring_open(Ring *ring, char *const *regions, int members, int member, size_t capacity, size_t piece) {
    *ring = (Ring){.member = member, .members = members, .capacity = capacity, .piece = piece};
    ring->peers = calloc(members, sizeof(Peer));
    for (int each = 0; ring->peers && each < members; each++) {
        ring->peers[each].region = (Region *)regions[each];
        ring->peers[each].buffer = regions[each] + buffer_offset(members);
    }
    return ring->peers != NULL;
}

void ring_close(Ring *ring) {
    free(ring->peers);
    ring->peers = NULL;
}

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* Waiting */

static Region *own_region(const Ring *ring) { return ring->peers[ring->member].region; }

static uint32_t futex_value(int member, Event event) { return (uint32_t)member << 2 | event; }

static Header *next_header(const Ring *ring, int writer) {
    const Peer *peer = &ring->peers[writer];
    return &peer->region->outboxes[ring->member].queue[peer->read % QUEUE_LENGTH];
}

static bool has_happened(Ring *ring, int member, Event event) {
    Peer *peer = &ring->peers[member];
    if (event == POSTED) {
        uint32_t number = atomic_load_explicit(&next_header(ring, member)->number, memory_order_acquire);
        return number == (uint32_t)(peer->read + 1);
    }
    uint64_t known = peer->released;
    peer->released = atomic_load_explicit(&peer->region->outboxes[ring->member].released, memory_order_acquire);
    return peer->released != known;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb"); /* `yield` takes no time on most cores */
#endif
}

/* Whether another member last ran on this core. Spinning would then only keep it from running. */
static bool shares_core(const Ring *ring) {
    int cpu = sched_getcpu() + 1;
    if (atomic_load_explicit(&own_region(ring)->cpu, memory_order_relaxed) != cpu) {
        atomic_store_explicit(&own_region(ring)->cpu, cpu, memory_order_relaxed);
    }
    for (int each = 0; each < ring->members; each++) {
        if (each != ring->member && atomic_load_explicit(&ring->peers[each].region->cpu, memory_order_relaxed) == cpu) {
            return true;
        }
    }
    return false;
}

static bool spin(Ring *ring, int member, Event event, int64_t nanoseconds) {
    int64_t until = now_ns() + nanoseconds;
    do {
        for (int turn = 0; turn < 16; turn++) {
            if (has_happened(ring, member, event)) {
                return true;
            }
            relax();
        }
    } while (now_ns() < until);
    return false;
}

/* Ranks that share a core hand it over. They stay runnable, so the kernel parts them if another core is idle. But a
 * busy process would keep the core for a whole time slice, whereas a sleeper gets it back when it is woken. */
static bool yield(Ring *ring, int member, Event event) {
    int64_t now = now_ns();
    const int64_t until = now + SPIN_NS;
    while (ring->yields_from <= now && now < until) {
        int64_t before = now;
        sched_yield();
        now = now_ns();
        if (now - before > LONG_YIELD_NS) {
            ring->yields_from = now + least(20 * (now - before), 2 * TICK_NS);
        }
        if (has_happened(ring, member, event)) {
            return true;
        }
    }
    return false;
}

/* The sleeper says so and then looks again; the waker acts and then looks for a sleeper. With a full fence in the
 * middle of each, at least one of them sees the other. */
static bool sleep_until(Ring *ring, int member, Event event) {
    _Atomic uint32_t *futex = &own_region(ring)->sleeps_on;
    int64_t left = TICK_NS, due = now_ns() + left;
    while (true) {
        atomic_store_explicit(futex, futex_value(member, event), memory_order_relaxed);
        atomic_thread_fence(memory_order_seq_cst);
        bool is_over = has_happened(ring, member, event);
        if (!is_over && !atomic_load_explicit(&ring->is_woken, memory_order_relaxed)) {
            syscall(SYS_futex, futex, FUTEX_WAIT, futex_value(member, event), &(struct timespec){0, left}, NULL, 0);
        }
        atomic_store_explicit(futex, 0, memory_order_relaxed);
        if (is_over || has_happened(ring, member, event)) {
            return true;
        }
        left = due - now_ns();
        bool is_due = atomic_exchange(&ring->is_woken, false) || left <= 0;
        if (!ring_on_tick(ring, is_due ? member : NOBODY)) {
            return false;
        }
        if (is_due) {
            left = TICK_NS;
            due = now_ns() + left;
        }
    }
}

static void wake(Region *sleeper) {
    atomic_store_explicit(&sleeper->sleeps_on, 0, memory_order_release);
    syscall(SYS_futex, &sleeper->sleeps_on, FUTEX_WAKE, 1, NULL, NULL, 0);
}

/* Call it after a full fence. */
static void announce(const Ring *ring, int member, Event event) {
    Region *region = ring->peers[member].region;
    if (atomic_load_explicit(&region->sleeps_on, memory_order_relaxed) == futex_value(ring->member, event)) {
        wake(region);
    }
}

void ring_wake(Ring *ring) {
    atomic_store(&ring->is_woken, true);
    atomic_thread_fence(memory_order_seq_cst);
    wake(own_region(ring));
}

/* The length of a delay is added to `total`, if there is one. */
static bool await(Ring *ring, int member, Event event, _Atomic int64_t *total) {
    if (has_happened(ring, member, event)) {
        return true;
    }
    bool may_spin = !shares_core(ring);
    if (may_spin && spin(ring, member, event, BRIEF_NS)) {
        return true;
    }
    if (!ring_on_delay(ring)) {
        return false;
    }
    int64_t began = now_ns();
    bool is_over = may_spin ? spin(ring, member, event, SPIN_NS) : yield(ring, member, event);
    is_over = is_over || sleep_until(ring, member, event);
    if (total != NULL) {
        atomic_fetch_add_explicit(total, now_ns() - began, memory_order_relaxed);
    }
    return is_over;
}

int64_t ring_take_wait(Ring *ring, int writer) {
    return atomic_exchange_explicit(&ring->peers[writer].waited, 0, memory_order_relaxed);
}

bool ring_attend(Ring *ring) {
    int64_t now = now_ns();
    if (now - ring->attended_at < TICK_NS) {
        return true;
    }
    bool is_same_stream = now - ring->attended_at < 2 * TICK_NS;
    ring->attended_at = now;
    return !is_same_stream || ring_on_tick(ring, NOBODY);
}

/* Writing */

static bool is_among(const Ring *ring, int member, int readers) {
    return readers == EVERYONE ? member != ring->member : member == readers;
}

static void prefetch_to_write(const void *address) {
#ifdef __x86_64__
    __asm__ volatile("prefetchw %0" : : "m"(*(const char *)address)); /* the builtin would fetch it only to read */
#else
    __builtin_prefetch(address, 1);
#endif
}

void ring_prepare(const Ring *ring) {
    for (int reader = 0; reader < ring->members; reader++) {
        prefetch_to_write(&own_region(ring)->outboxes[reader].queue[ring->peers[reader].posted % QUEUE_LENGTH]);
    }
    size_t start = ring->head % ring->capacity;
    size_t end = least(start + least(ring->head - ring->start, PREPARED), ring->capacity); /* as long as the last */
    for (size_t at = start; at < end; at += CACHE_LINE) {
        prefetch_to_write(ring->peers[ring->member].buffer + at);
    }
}

static bool await_release(Ring *ring, int reader) {
    bool is_released = await(ring, reader, RELEASED, NULL);
    ring->has_progressed |= is_released;
    return is_released;
}

char *ring_reserve(Ring *ring, size_t nbytes, size_t window) {
    uint64_t start = ring->head;
    if (start % ring->capacity + nbytes > window) {
        start = round_up(start, ring->capacity);
    }
    uint64_t end = start + round_up(nbytes, CACHE_LINE);
    for (int reader = 0; reader < ring->members; reader++) {
        Peer *peer = &ring->peers[reader];
        while (peer->released < peer->posted && peer->positions[peer->released % QUEUE_LENGTH] + ring->capacity < end) {
            if (!await_release(ring, reader)) {
                return NULL;
            }
        }
    }
    ring->start = start;
    ring->head = end;
    return ring->peers[ring->member].buffer + start % ring->capacity;
}

/* With `body`, that goes into the header. */
static bool post(Ring *ring, int readers, Kind kind, uint64_t tag, const char *body, size_t nbytes) {
    for (int reader = 0; reader < ring->members; reader++) {
        Peer *peer = &ring->peers[reader];
        while (is_among(ring, reader, readers) && peer->posted - peer->released >= QUEUE_LENGTH) {
            if (!await_release(ring, reader)) {
                return false;
            }
        }
    }
    for (int reader = 0; reader < ring->members; reader++) {
        if (is_among(ring, reader, readers)) {
            Peer *peer = &ring->peers[reader];
            Header *header = &own_region(ring)->outboxes[reader].queue[peer->posted % QUEUE_LENGTH];
            peer->positions[peer->posted % QUEUE_LENGTH] = body ? ring->head : ring->start;
            header->kind = kind;
            header->nbytes = nbytes;
            header->offset = body ? IN_HEADER : ring->start % ring->capacity;
            header->tag = tag;
            if (body) {
                memcpy(header->body, body, nbytes);
            }
            atomic_store_explicit(&header->number, (uint32_t)++peer->posted, memory_order_release);
            ring->moved += nbytes;
        }
    }
    atomic_thread_fence(memory_order_seq_cst);
    for (int reader = 0; reader < ring->members; reader++) {
        if (is_among(ring, reader, readers)) {
            announce(ring, reader, POSTED);
        }
    }
    return true;
}

bool ring_post(Ring *ring, int reader, Kind kind, uint64_t tag, size_t nbytes) {
    return post(ring, reader, kind, tag, NULL, nbytes);
}

bool ring_send(Ring *ring, int reader, Kind kind, uint64_t tag, const char *body, size_t nbytes, size_t window) {
    if (nbytes <= sizeof((Header *)NULL)->body) {
        return post(ring, reader, kind, tag, nbytes ? body : "", nbytes);
    }
    char *room = ring_reserve(ring, nbytes, window);
    if (room == NULL) {
        return false;
    }
    memcpy(room, body, nbytes);
    return ring_post(ring, reader, kind, tag, nbytes);
}

/* Reading */

static bool peek(Ring *ring, int writer, Message *message, _Atomic int64_t *waited) {
    if (!await(ring, writer, POSTED, waited)) {
        return false;
    }
    const Header *header = next_header(ring, writer);
    size_t offset = header->offset;
    *message = (Message){.kind = header->kind, .tag = header->tag, .nbytes = header->nbytes};
    if (offset == IN_HEADER ? message->nbytes > sizeof header->body : offset + message->nbytes > ring->capacity) {
        return ring_on_damage(ring, writer);
    }
    message->body = offset == IN_HEADER ? header->body : ring->peers[writer].buffer + offset;
    ring->peers[writer].peeked = message->nbytes;
    return true;
}

bool ring_peek(Ring *ring, int writer, Message *message) {
    return peek(ring, writer, message, &ring->peers[writer].waited);
}

bool ring_peek_chunk(Ring *ring, int writer, size_t nbytes, Message *message) {
    if (!peek(ring, writer, message, NULL)) {
        return false;
    }
    ring->has_progressed = true;
    return (message->kind == CHUNK && message->nbytes == nbytes) || ring_on_damage(ring, writer);
}

void ring_release(Ring *ring, int writer) {
    Peer *peer = &ring->peers[writer];
    ring->moved += peer->peeked;
    atomic_store_explicit(&own_region(ring)->outboxes[writer].released, ++peer->read, memory_order_release);
    atomic_thread_fence(memory_order_seq_cst);
    announce(ring, writer, RELEASED);
}
