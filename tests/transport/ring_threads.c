/* ring_threads MEMBERS: threads that broadcast and reduce through tiny rings, with pauses that put the others to sleep.
 * It aborts on a wrong result, and on a wait that lasts although what it waits for has happened. */
#include <assert.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "streams.h"

enum { MOST_MEMBERS = 8, CAPACITY = 1536, PIECE = 256, LONGEST = 1500, CALLS = 1500 };

static int members;
static char *regions[MOST_MEMBERS];

bool ring_on_delay(Ring *ring) { return true; }
bool ring_on_damage(Ring *ring, int writer) { abort(); }
bool ring_on_tick(Ring *ring, int awaited) { return true; }

static int32_t element(int call, int member, int index) { return call * 31 + member * 1009 + index; }

static Combine *int32_sum(void) {
    const Kernel *kernel = KERNELS;
    while (strcmp(kernel->name, "int32 sum")) {
        kernel++;
    }
    return kernel->combine;
}

static void make_call(Ring *ring, int call, unsigned *seed) {
    int32_t data[LONGEST];
    Term terms[MOST_MEMBERS];
    const int count = 1 + rand_r(seed) % (call % 2 ? LONGEST : 20), cut = rand_r(seed) % count;
    const int chosen = rand_r(seed) % members, kind = rand_r(seed) % 3;
    for (int index = 0; index < count; index++) {
        data[index] = element(call, ring->member, index);
    }
    const Span halves[] = {{(char *)data, 4 * cut}, {(char *)(data + cut), 4 * count}};
    const Reduction reduction = {int32_sum(), {halves, 2}, {halves, 2}, 1, 1, kind == 1 ? chosen : EVERYONE, false};
    assert(kind ? stream_reduce(ring, &reduction, terms)
                : stream_broadcast(ring, chosen, (char *)data, 4 * count, false));
    for (int index = 0; index < count; index++) {
        int32_t expected = kind ? 0 : element(call, chosen, index);
        for (int member = 0; kind && member < members; member++) {
            expected += element(call, member, index);
        }
        assert(data[index] == (kind == 1 && ring->member != chosen ? element(call, ring->member, index) : expected));
    }
}

static void *run_member(void *member) {
    Ring ring;
    int slow_calls = 0;
    unsigned shared_seed = 1, own_seed = (uintptr_t)member;
    assert(ring_open(&ring, regions, members, (uintptr_t)member, CAPACITY, PIECE));
    for (int call = 0; call < CALLS; call++) {
        if (rand_r(&own_seed) % 8 == 0) {
            usleep(rand_r(&own_seed) % 400);
        }
        int64_t began = now_ns();
        make_call(&ring, call, &shared_seed);
        slow_calls += now_ns() - began > 45000000;
        assert(slow_calls < 50); /* a busy machine stalls a few, but a lost wake-up makes hundreds last for a tick */
    }
    ring_close(&ring);
    return NULL;
}

int main(int count, char **arguments) {
    pthread_t threads[MOST_MEMBERS];
    members = atoi(arguments[1]);
    for (int member = 0; member < members; member++) {
        size_t nbytes = ring_region_bytes(members, CAPACITY);
        regions[member] = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    }
    for (uintptr_t member = 0; member < (uintptr_t)members; member++) {
        pthread_create(&threads[member], NULL, run_member, (void *)member);
    }
    for (int member = 0; member < members; member++) {
        pthread_join(threads[member], NULL);
    }
}
