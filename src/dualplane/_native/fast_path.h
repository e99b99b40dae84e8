/* Whole collectives in one call each. collectives/fast_path.py says when they apply.
 *
 * A call checks its operands, looks up its plan, and makes every peer an offer: the plan's signature, with the data if
 * that is short. If all offers are equal, it moves the rest. Otherwise it *misses*: it returns NotImplemented, has
 * changed nothing, and the general path makes the same call. All ranks see the same offers, so all or none miss.
 */
#pragma once
#include "core.h"

/* The objects and functions that `open_fast_calls` hands over, and the attributes that are read on every call. */
// clang-format off
#define HOOKS(X) \
    X(comm) X(executor) X(deadline) X(monitor) X(profiler) X(profiler_flag) X(acquire) X(without_blocking) \
    X(release) X(begin) X(on_error) X(plan_gather) X(plan_broadcast) X(plan_reduce) X(plan_form) X(allocate_form) \
    X(allocate) X(mark_written) X(is_contiguous) X(is_neg) X(data_ptr) X(storage_offset) X(tensor_type) \
    X(parameter_type)
#define NAMES(X) \
    X(label) X(issued) X(number) X(running) X(last_async) X(fault) X(broadcast) X(all_reduce) X(is_cpu) X(dtype) \
    X(shape)
// clang-format on
#define FIELD(name) PyObject *name;

/* A tensor that follows its member's offer. */
typedef struct {
    char *target;
    size_t nbytes;
    bool is_cold;
} Stream;

typedef struct {
    PyObject_HEAD
    RingObject *ring;
    Message *offers; /* by member */
    Stream *streams; /* likewise */
    double seconds;
    struct {
        HOOKS(FIELD)
    } hooks;
    struct {
        NAMES(FIELD)
    } names;
} FastCalls;

/* A call that holds the executor's turn. */
typedef struct {
    FastCalls *self;
    PyObject *name, *timeout;
    PyObject *label;
    long long number; /* once it has made its offer */
    bool has_begun;   /* the executor knows of it */
    int64_t opened_at;
} Call;

/* Each of these takes a new reference, or NULL after an error. */

static inline bool is_same(PyObject *result, PyObject *expected) {
    Py_XDECREF(result);
    return result == expected;
}

static inline size_t to_number(PyObject *result) {
    size_t number = result == NULL ? 0 : PyLong_AsSize_t(result);
    Py_XDECREF(result);
    return number;
}

/* fast_path.c: the offers. The first waits for every peer's, as the general path's handshake would. */

bool agree(Call *call, uint64_t signature, const char *body, size_t nbytes);
void release_offers(FastCalls *self);

/* fast_calls.c: each takes the arguments that core.pyi lists, and returns NULL after a miss or an error. */

PyObject *make_all_gather(Call *call, PyObject *detail, PyObject *value, bool copies_own);
PyObject *make_broadcast(Call *call, PyObject *tensor, PyObject *src);
PyObject *make_all_reduce(Call *call, PyObject *tensor, PyObject *op, PyObject *out);
