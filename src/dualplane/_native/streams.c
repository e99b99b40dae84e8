/* The algorithms of streams.h.
 *
 * A reduction is a reduce-scatter and an all-gather of each piece. Every member owns one slice of it, and combines the
 * shares of that slice in the members' order, so all get the same bits. Three pieces are under way at once: one's
 * shares leave, the one before is combined, and the totals of the one before that arrive. So members that keep pace
 * never wait, and what one has in flight always fits the window.
 */
#include "streams.h"

#include <string.h>

#define LONG_STREAM (128 << 10) /* bytes that take more than microseconds */
#define SHORTEST_PIECE (16 << 10)

typedef struct {
    size_t start, nbytes;
} Range;

/* A short stream has short pieces, so that its readers need not wait for all of it. */
static size_t piece_for(const Ring *ring, size_t nbytes) {
    return least(ring->piece, round_up(nbytes / 8 + 1, SHORTEST_PIECE));
}

static bool attend(Ring *ring, size_t nbytes) {
    return nbytes < LONG_STREAM || (ring_on_delay(ring) && ring_attend(ring));
}

bool stream_broadcast(Ring *ring, int root, char *data, size_t nbytes, bool is_cold) {
    const size_t piece = piece_for(ring, nbytes);
    for (size_t start = 0; start < nbytes; start += piece) {
        size_t length = least(piece, nbytes - start);
        Message message;
        if (!attend(ring, nbytes)) {
            return false;
        }
        if (root == ring->member) {
            if (!ring_send(ring, EVERYONE, CHUNK, 0, data + start, length, stream_window(ring))) {
                return false;
            }
        } else if (ring_peek_chunk(ring, root, length, &message)) {
            copy_bytes(data + start, message.body, length, is_cold);
            ring_release(ring, root);
        } else {
            return false;
        }
    }
    return true;
}

/* The address of byte `at`. `nbytes` is cut down to what follows it in the same span. */
static char *locate(Spans all, size_t at, size_t *nbytes) {
    size_t low = 0, high = all.count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (all.spans[middle].end > at) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    *nbytes = least(*nbytes, all.spans[low].end - at);
    return all.spans[low].data + (at - (low ? all.spans[low - 1].end : 0));
}

static void gather(char *target, Spans source, Range range) {
    for (size_t done = 0, run; (run = range.nbytes - done); done += run) {
        const char *data = locate(source, range.start + done, &run);
        memcpy(target + done, data, run);
    }
}

static void scatter(Spans target, Range range, const char *source, bool is_cold) {
    for (size_t done = 0, run; (run = range.nbytes - done); done += run) {
        char *data = locate(target, range.start + done, &run);
        copy_bytes(data, source + done, run, is_cold);
    }
}

/* The slice of a piece that a member owns. Those of the last members may be empty. */
static Range slice_of(const Ring *ring, Range piece, int member) {
    size_t width = round_up((piece.nbytes + ring->members - 1) / ring->members, CACHE_LINE);
    size_t offset = least(member * width, piece.nbytes);
    return (Range){piece.start + offset, least(width, piece.nbytes - offset)};
}

static bool is_receiver(const Ring *ring, const Reduction *reduction) {
    return reduction->receiver == EVERYONE || reduction->receiver == ring->member;
}

/* Each slice goes to its owner, with this member's scale as its tag. */
static bool send_shares(Ring *ring, const Reduction *reduction, Range piece) {
    uint64_t tag;
    memcpy(&tag, &reduction->scale, sizeof tag);
    for (int owner = 0; owner < ring->members; owner++) {
        Range slice = slice_of(ring, piece, owner);
        if (owner != ring->member && slice.nbytes) {
            char *room = ring_reserve(ring, slice.nbytes, stream_window(ring));
            if (room == NULL) {
                return false;
            }
            gather(room, reduction->share, slice);
            if (!ring_post(ring, owner, CHUNK, tag, slice.nbytes)) {
                return false;
            }
        }
    }
    return true;
}

static bool combine_slice(Ring *ring, const Reduction *reduction, Range piece, Term *terms) {
    const Range slice = slice_of(ring, piece, ring->member);
    if (!slice.nbytes) {
        return true;
    }
    char *total = ring_reserve(ring, slice.nbytes, stream_window(ring));
    if (total == NULL) {
        return false;
    }
    for (int member = 0; member < ring->members; member++) {
        Message share;
        if (member != ring->member) {
            if (!ring_peek_chunk(ring, member, slice.nbytes, &share)) {
                return false;
            }
            terms[member].data = share.body;
            memcpy(&terms[member].scale, &share.tag, sizeof share.tag);
        }
    }
    for (size_t done = 0, run; (run = slice.nbytes - done); done += run) {
        terms[ring->member] = (Term){locate(reduction->share, slice.start + done, &run), reduction->scale};
        char *target = is_receiver(ring, reduction) ? locate(reduction->total, slice.start + done, &run) : total + done;
        reduction->combine(target, terms, ring->members, run, reduction->divisor);
        if (reduction->receiver == EVERYONE) { /* a copy takes lines from the readers' caches faster than the kernel */
            memcpy(total + done, target, run);
        }
        for (int member = 0; member < ring->members; member++) {
            terms[member].data += run;
        }
    }
    for (int member = 0; member < ring->members; member++) {
        if (member != ring->member) {
            ring_release(ring, member);
        }
    }
    return reduction->receiver == ring->member || ring_post(ring, reduction->receiver, CHUNK, 0, slice.nbytes);
}

static bool collect_totals(Ring *ring, const Reduction *reduction, Range piece) {
    for (int owner = 0; owner < ring->members && is_receiver(ring, reduction); owner++) {
        Range slice = slice_of(ring, piece, owner);
        Message total;
        if (owner != ring->member && slice.nbytes) {
            if (!ring_peek_chunk(ring, owner, slice.nbytes, &total)) {
                return false;
            }
            scatter(reduction->total, slice, total.body, reduction->is_cold);
            ring_release(ring, owner);
        }
    }
    return true;
}

/* Piece number `index`, which is empty before the first and after the last. */
static Range piece_at(ptrdiff_t index, size_t piece, size_t nbytes) {
    size_t start = index < 0 ? nbytes : least(index * piece, nbytes);
    return (Range){start, least(piece, nbytes - start)};
}

bool stream_reduce(Ring *ring, const Reduction *reduction, Term *terms) {
    const size_t nbytes = reduction->share.spans[reduction->share.count - 1].end;
    const size_t piece = piece_for(ring, nbytes);
    const ptrdiff_t pieces = (nbytes + piece - 1) / piece;
    for (ptrdiff_t step = 0; step < pieces + 2; step++) {
        bool goes_on = attend(ring, nbytes) && send_shares(ring, reduction, piece_at(step, piece, nbytes))
                       && combine_slice(ring, reduction, piece_at(step - 1, piece, nbytes), terms)
                       && collect_totals(ring, reduction, piece_at(step - 2, piece, nbytes));
        if (!goes_on) {
            return false;
        }
    }
    return true;
}
