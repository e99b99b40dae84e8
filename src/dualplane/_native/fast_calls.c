/* The Python type `FastCalls`: whole collectives in one call each. collectives/fast_path.py says when they apply.
 *
 * A call checks its operands, looks up its plan, and makes every peer an offer: the plan's signature, with the data if
 * that is short. If all offers are equal, it moves the rest. Otherwise it *misses*: it returns NotImplemented, has
 * changed nothing, and the general path makes the same call. All ranks see the same offers, so all or none miss.
 */
#include "core.h"

#include <structmember.h>

/* The objects and functions that `open_fast_calls` hands over, and the attributes that are read on every call. */
// clang-format off
#define HOOKS(X) \
    X(comm) X(executor) X(deadline) X(monitor) X(profiler) X(acquire) X(without_blocking) X(release) X(begin) \
    X(on_error) X(plan_gather) X(plan_broadcast) X(plan_reduce) X(allocate) X(mark_written) X(tensor_type) \
    X(parameter_type)
#define NAMES(X) \
    X(label) X(issued) X(number) X(running) X(last_async) X(fault) X(_is_profiler_enabled) X(broadcast) \
    X(all_reduce) X(is_cpu) X(dtype) X(shape) X(is_contiguous) X(is_neg) X(data_ptr) X(storage_offset)
// clang-format on
#define FIELD(name) PyObject *name;
#define WIDEST_ELEMENT 16
#define OFFERS_WINDOW (32 << 10) /* the least that offers go round in */

typedef struct {
    PyObject_HEAD
    RingObject *ring;
    Message *offers; /* by member */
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

/* A contiguous CPU tensor whose memory is its value. */
typedef struct {
    char *data;
    PyObject *dtype, *shape;
} Operand;

/* fast_path.py: TensorPlan.pack */
typedef struct {
    uint64_t signature, nbytes;
    int32_t kernel, divisor;
    bool is_inline, is_cold;
} Plan;

/* Each of these takes a new reference, or NULL after an error. */

static bool is_same(PyObject *result, PyObject *expected) {
    Py_XDECREF(result);
    return result == expected;
}

static size_t to_number(PyObject *result) {
    size_t number = result == NULL ? 0 : PyLong_AsSize_t(result);
    Py_XDECREF(result);
    return number;
}

/* The executor's side of a call */

static bool is_plain_timeout(PyObject *timeout) {
    bool is_number = PyFloat_CheckExact(timeout) || PyLong_CheckExact(timeout);
    return timeout == Py_None || (is_number && PyFloat_AsDouble(timeout) > 0);
}

static bool take_turn(FastCalls *self) {
    return is_same(PyObject_Call(self->hooks.acquire, self->hooks.without_blocking, NULL), Py_True);
}

/* Whether a call that holds the turn can run now, on this thread, with nothing else to do on the way. */
static bool open_call(Call *call) {
    FastCalls *self = call->self;
    call->opened_at = now_ns();
    ring_prepare(&self->ring->ring);
    return is_plain_timeout(call->timeout) && is_same(PyObject_GetAttr(self->hooks.monitor, self->names.fault), Py_None)
           && is_same(PyObject_GetAttr(self->hooks.executor, self->names.last_async), Py_None)
           && is_same(PyObject_GetAttr(self->hooks.profiler, self->names._is_profiler_enabled), Py_False)
           && (call->label = PyObject_GetAttr(self->hooks.comm, self->names.label)) != NULL;
}

static bool set_number(FastCalls *self, long long value) {
    PyObject *number = PyLong_FromLongLong(value);
    bool is_set = number != NULL && PyObject_SetAttr(self->hooks.executor, self->names.issued, number) == 0
                  && PyObject_SetAttr(self->hooks.deadline, self->names.number, number) == 0;
    Py_XDECREF(number);
    return is_set;
}

/* Only once the GIL is released can another thread ask what this one is doing, and only then can it time out. */
static bool begin_call(void *pointer) {
    Call *call = pointer;
    call->has_begun = true;
    return has_returned(
        PyObject_CallFunctionObjArgs(call->self->hooks.begin, call->name, call->label, call->timeout, NULL));
}

/* The pending exception as an object, or NULL. */
static PyObject *take_error(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback != NULL) {
        PyException_SetTraceback(error, traceback);
    }
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* Give the turn back. `result` is NULL after a miss or an error, and an error in the operands is a miss too. */
static PyObject *close_call(Call *call, PyObject *result) {
    FastCalls *self = call->self;
    self->ring->before_delay = NULL;
    if (PyErr_Occurred()) {
        PyObject *error = take_error();
        Py_XDECREF(PyObject_CallFunctionObjArgs(self->hooks.on_error, error, call->number ? Py_True : Py_False, NULL));
        Py_DECREF(error);
    } else if (result == NULL && call->number) {
        set_number(self, call->number - 1);
    }
    PyObject *error = PyErr_Occurred() ? take_error() : NULL;
    if (call->has_begun) {
        PyObject_SetAttr(self->hooks.executor, self->names.running, Py_None);
    }
    Py_XDECREF(PyObject_CallNoArgs(self->hooks.release));
    Py_XDECREF(call->label);
    self->seconds += (now_ns() - call->opened_at) * 1e-9;
    if (error != NULL) {
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error, PyException_GetTraceback(error));
    }
    if (PyErr_Occurred()) {
        Py_XDECREF(result);
        return NULL;
    }
    return result == NULL ? Py_NewRef(Py_NotImplemented) : result;
}

/* Offers */

/* What else a peer has sent is left for the general path. */
static void release_offers(FastCalls *self) {
    Ring *ring = &self->ring->ring;
    for (int member = 0; member < ring->members; member++) {
        if (member != ring->member && self->offers[member].kind == OFFER) {
            ring_release(ring, member);
        }
    }
}

/* Whether every peer makes the same offer. It waits for all, as the general path's handshake would. */
static bool agree(Call *call, uint64_t signature, const char *body, size_t nbytes) {
    FastCalls *self = call->self;
    Ring *ring = &self->ring->ring;
    call->number = to_number(PyObject_GetAttr(self->hooks.executor, self->names.issued)) + 1;
    if (PyErr_Occurred() || !set_number(self, call->number)) {
        return false;
    }
    self->ring->before_delay = begin_call;
    self->ring->call = call;
    size_t window = least(stream_window(ring), OFFERS_WINDOW + 4 * nbytes);
    bool goes_on = ring_send(ring, EVERYONE, OFFER, signature, body, nbytes, window);
    bool are_equal = true;
    for (int member = 0; goes_on && member < ring->members; member++) {
        Message *offer = &self->offers[member];
        *offer = (Message){OFFER, signature, nbytes, body};
        goes_on = member == ring->member || ring_peek(ring, member, offer);
        are_equal &= offer->kind == OFFER && offer->tag == signature;
    }
    if (goes_on && !are_equal) {
        release_offers(self);
    }
    return retake_gil(self->ring, goes_on && are_equal);
}

static bool has_length(FastCalls *self, int member, size_t nbytes) {
    return self->offers[member].nbytes == nbytes || ring_on_damage(&self->ring->ring, member);
}

/* Tensors */

/* The caller frees the operand either way. A tensor with no storage, such as a sparse one, raises. */
static bool inspect(FastCalls *self, PyObject *tensor, Operand *operand) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    bool is_plain = (type == self->hooks.tensor_type || type == self->hooks.parameter_type)
                    && is_same(PyObject_GetAttr(tensor, self->names.is_cpu), Py_True)
                    && is_same(PyObject_CallMethodObjArgs(tensor, self->names.is_contiguous, NULL), Py_True)
                    && is_same(PyObject_CallMethodObjArgs(tensor, self->names.is_neg, NULL), Py_False)
                    && (operand->dtype = PyObject_GetAttr(tensor, self->names.dtype)) != NULL
                    && (operand->shape = PyObject_GetAttr(tensor, self->names.shape)) != NULL;
    uintptr_t address = is_plain ? to_number(PyObject_CallMethodObjArgs(tensor, self->names.data_ptr, NULL)) : 0;
    if (address == 0 || PyErr_Occurred()) {
        return false;
    }
    /* In a storage that was freed, the address is only the offset. */
    size_t offset = to_number(PyObject_CallMethodObjArgs(tensor, self->names.storage_offset, NULL));
    operand->data = (char *)address;
    return !PyErr_Occurred() && address > offset * WIDEST_ELEMENT;
}

static void free_operand(Operand *operand) {
    Py_XDECREF(operand->dtype);
    Py_XDECREF(operand->shape);
}

static bool find_plan(Call *call, PyObject *planner, PyObject *argument, const Operand *operand, Plan *plan) {
    PyObject *packed =
        PyObject_CallFunctionObjArgs(planner, call->label, argument, operand->dtype, operand->shape, NULL);
    bool is_found = packed != NULL && packed != Py_None && PyBytes_Size(packed) == sizeof *plan;
    if (is_found) {
        memcpy(plan, PyBytes_AsString(packed), sizeof *plan);
    }
    Py_XDECREF(packed);
    return is_found;
}

/* Tell autograd, so that it refuses a backward through the old values. */
static bool mark_written(FastCalls *self, PyObject *tensor) {
    PyObject *tensors = PyTuple_Pack(1, tensor);
    bool is_marked =
        tensors != NULL && has_returned(PyObject_CallFunctionObjArgs(self->hooks.mark_written, tensors, NULL));
    Py_XDECREF(tensors);
    return is_marked;
}

/* The calls */

static PyObject *gather_bytes(Call *call, PyObject *detail, PyObject *payload) {
    FastCalls *self = call->self;
    Ring *ring = &self->ring->ring;
    char *body;
    Py_ssize_t nbytes;
    if (PyBytes_AsStringAndSize(payload, &body, &nbytes) < 0 || (size_t)nbytes > ring->piece) {
        return NULL;
    }
    uint64_t signature =
        to_number(PyObject_CallFunctionObjArgs(self->hooks.plan_gather, call->label, call->name, detail, NULL));
    if (PyErr_Occurred() || !agree(call, signature, body, nbytes)) {
        return NULL;
    }
    PyObject *payloads = PyList_New(ring->members);
    for (int member = 0; payloads != NULL && member < ring->members; member++) {
        const Message *offer = &self->offers[member];
        PyObject *theirs =
            member == ring->member ? Py_NewRef(payload) : PyBytes_FromStringAndSize(offer->body, offer->nbytes);
        if (theirs == NULL || PyList_SetItem(payloads, member, theirs) < 0) {
            Py_CLEAR(payloads);
        }
    }
    release_offers(self);
    return payloads;
}

static bool broadcast_operand(Call *call, PyObject *tensor, const Operand *operand, PyObject *src) {
    FastCalls *self = call->self;
    Ring *ring = &self->ring->ring;
    Plan plan;
    if (!PyLong_CheckExact(src) || !find_plan(call, self->hooks.plan_broadcast, src, operand, &plan)) {
        return false;
    }
    const int root = (int)PyLong_AsLong(src); /* which the plan has checked */
    const bool is_root = root == ring->member;
    if (!agree(call, plan.signature, operand->data, is_root && plan.is_inline ? plan.nbytes : 0)) {
        return false;
    }
    if (plan.is_inline && !is_root) {
        if (!has_length(self, root, plan.nbytes)) {
            return false;
        }
        copy_bytes(operand->data, self->offers[root].body, plan.nbytes, false);
    }
    release_offers(self);
    return (is_root || mark_written(self, tensor))
           && (plan.is_inline
               || retake_gil(self->ring, stream_broadcast(ring, root, operand->data, plan.nbytes, plan.is_cold)));
}

static bool reduce_operand(Call *call, const Plan *plan, char *share, PyObject *out, char *total) {
    FastCalls *self = call->self;
    Ring *ring = &self->ring->ring;
    Term *terms = self->ring->terms;
    Combine *combine = kernel_numbered(plan->kernel);
    if (combine == NULL || !agree(call, plan->signature, share, plan->is_inline ? plan->nbytes : 0)) {
        return false;
    }
    if (plan->is_inline) {
        for (int member = 0; member < ring->members; member++) {
            if (!has_length(self, member, plan->nbytes)) {
                return false;
            }
            terms[member] = (Term){self->offers[member].body, 1};
        }
        combine(total, terms, ring->members, plan->nbytes, plan->divisor);
    }
    release_offers(self);
    const Reduction reduction = {
        .combine = combine,
        .share = {&(Span){share, plan->nbytes}, 1},
        .total = {&(Span){total, plan->nbytes}, 1},
        .scale = 1,
        .divisor = plan->divisor,
        .receiver = EVERYONE,
        .is_cold = plan->is_cold && total != share,
    };
    return mark_written(self, out)
           && (plan->is_inline || retake_gil(self->ring, stream_reduce(ring, &reduction, terms)));
}

/* Whether `total` is like `share`, and lies either in the same place or apart from it. */
static bool can_take(const Operand *total, const Operand *share, size_t nbytes) {
    uintptr_t to = (uintptr_t)total->data, from = (uintptr_t)share->data;
    return total->dtype == share->dtype && PyObject_RichCompareBool(total->shape, share->shape, Py_EQ) == 1
           && (to == from || (to > from ? to - from : from - to) >= nbytes);
}

static PyObject *reduce_tensor(Call *call, PyObject *tensor, PyObject *op, PyObject *out) {
    FastCalls *self = call->self;
    Operand share = {0}, total = {0};
    Plan plan;
    PyObject *result = NULL;
    if (PyUnicode_CheckExact(op) && inspect(self, tensor, &share)
        && find_plan(call, self->hooks.plan_reduce, op, &share, &plan)) {
        result = out == Py_None ? PyObject_CallFunctionObjArgs(self->hooks.allocate, tensor, NULL) : Py_NewRef(out);
    }
    if (result != NULL) {
        bool fits = result == tensor || (inspect(self, result, &total) && can_take(&total, &share, plan.nbytes));
        if (!fits || !reduce_operand(call, &plan, share.data, result, result == tensor ? share.data : total.data)) {
            Py_CLEAR(result);
        }
    }
    free_operand(&share);
    free_operand(&total);
    return result;
}

static PyObject *missed(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented); }

static PyObject *all_gather(FastCalls *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4) || !take_turn(self)) {
        return missed();
    }
    Call call = {self, .name = args[0], .timeout = args[3]};
    return close_call(&call, open_call(&call) ? gather_bytes(&call, args[1], args[2]) : NULL);
}

static PyObject *broadcast(FastCalls *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 3) || !take_turn(self)) {
        return missed();
    }
    Call call = {self, .name = self->names.broadcast, .timeout = args[2]};
    Operand operand = {0};
    bool is_done =
        open_call(&call) && inspect(self, args[0], &operand) && broadcast_operand(&call, args[0], &operand, args[1]);
    free_operand(&operand);
    return close_call(&call, is_done ? Py_NewRef(args[0]) : NULL);
}

static PyObject *all_reduce(FastCalls *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4) || !take_turn(self)) {
        return missed();
    }
    Call call = {self, .name = self->names.all_reduce, .timeout = args[3]};
    return close_call(&call, open_call(&call) ? reduce_tensor(&call, args[0], args[1], args[2]) : NULL);
}

/* Life */

static PyObject *new_calls(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *ring, *hooks;
    if (!PyArg_ParseTuple(args, "OO", &ring, &hooks)) {
        return NULL;
    }
    if (!is_ring(ring)) {
        return PyErr_Format(PyExc_TypeError, "FastCalls takes a Ring");
    }
    FastCalls *self = (FastCalls *)PyType_GenericAlloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    self->ring = (RingObject *)Py_NewRef(ring);
    self->offers = PyMem_New(Message, self->ring->ring.members);
#define GET_HOOK(name) &&(self->hooks.name = PyObject_GetAttrString(hooks, #name))
#define INTERN(name) &&(self->names.name = PyUnicode_InternFromString(#name))
    if (!((self->offers != NULL || PyErr_NoMemory()) HOOKS(GET_HOOK) NAMES(INTERN))) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static int traverse(FastCalls *self, visitproc visit, void *arg) {
#define VISIT_HOOK(name) Py_VISIT(self->hooks.name);
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT((PyObject *)self->ring);
    HOOKS(VISIT_HOOK)
    return 0;
}

static int clear(FastCalls *self) {
#define CLEAR_HOOK(name) Py_CLEAR(self->hooks.name);
#define CLEAR_NAME(name) Py_CLEAR(self->names.name);
    PyMem_Free(self->offers);
    self->offers = NULL;
    Py_CLEAR(self->ring);
    HOOKS(CLEAR_HOOK)
    NAMES(CLEAR_NAME)
    return 0;
}

static PyMethodDef methods[] = {
    {"all_gather", FASTCALL(all_gather), NULL},
    {"broadcast", FASTCALL(broadcast), NULL},
    {"all_reduce", FASTCALL(all_reduce), NULL},
    {NULL},
};

static PyMemberDef members[] = {{"seconds", T_DOUBLE, offsetof(FastCalls, seconds), READONLY, NULL}, {NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, new_calls},
    {Py_tp_dealloc, free_object},
    {Py_tp_traverse, traverse},
    {Py_tp_clear, clear},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec fast_calls_spec = {
    "dualplane._native.core.FastCalls", sizeof(FastCalls), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots,
};
