/* The Python type `FastCalls`: how a call takes its turn, makes its offer, and ends. */
#include "fast_path.h"

#include <structmember.h>

#define OFFERS_WINDOW (32 << 10) /* the least that offers go round in */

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
           && is_same(PyObject_GetAttr(self->hooks.profiler, self->hooks.profiler_flag), Py_False)
           && (call->label = PyObject_GetAttr(self->hooks.comm, self->names.label)) != NULL;
}

static bool set_number(FastCalls *self, long long value) {
    PyObject *number = PyLong_FromLongLong(value);
    bool is_set = number != NULL && PyObject_SetAttr(self->hooks.executor, self->names.issued, number) == 0
                  && PyObject_SetAttr(self->hooks.deadline, self->names.number, number) == 0;
    Py_XDECREF(number);
    return is_set;
}

static bool take_number(Call *call) {
    if (call->number == 0) {
        call->number = to_number(PyObject_GetAttr(call->self->hooks.executor, call->self->names.issued)) + 1;
        return !PyErr_Occurred() && set_number(call->self, call->number);
    }
    return true;
}

/* Only once the GIL is released can another thread ask what this one is doing, and only then can it time out. */
static bool begin_call(void *pointer) {
    Call *call = pointer;
    call->has_begun = true;
    return take_number(call)
           && has_returned(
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
void release_offers(FastCalls *self) {
    Ring *ring = &self->ring->ring;
    for (int member = 0; member < ring->members; member++) {
        if (member != ring->member && self->offers[member].kind == OFFER) {
            ring_release(ring, member);
        }
    }
}

bool agree(Call *call, uint64_t signature, const char *body, size_t nbytes) {
    FastCalls *self = call->self;
    Ring *ring = &self->ring->ring;
    self->ring->before_delay = begin_call;
    self->ring->call = call;
    size_t window = least(stream_window(ring), OFFERS_WINDOW + 4 * nbytes);
    bool goes_on = ring_send(ring, EVERYONE, OFFER, signature, body, nbytes, window);
    goes_on = retake_gil(self->ring, goes_on) && take_number(call); /* while the offer travels */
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

/* Methods */

static PyObject *missed(void) { return PyErr_Occurred() ? NULL : Py_NewRef(Py_NotImplemented); }

static PyObject *all_gather(FastCalls *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 5) || !take_turn(self)) {
        return missed();
    }
    Call call = {self, .name = args[0], .timeout = args[4]};
    return close_call(&call, open_call(&call) ? make_all_gather(&call, args[1], args[2], args[3] == Py_True) : NULL);
}

static PyObject *broadcast(FastCalls *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 3) || !take_turn(self)) {
        return missed();
    }
    Call call = {self, .name = self->names.broadcast, .timeout = args[2]};
    return close_call(&call, open_call(&call) ? make_broadcast(&call, args[0], args[1]) : NULL);
}

static PyObject *all_reduce(FastCalls *self, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4) || !take_turn(self)) {
        return missed();
    }
    Call call = {self, .name = self->names.all_reduce, .timeout = args[3]};
    return close_call(&call, open_call(&call) ? make_all_reduce(&call, args[0], args[1], args[2]) : NULL);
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
    self->streams = PyMem_New(Stream, self->ring->ring.members);
#define GET_HOOK(name) &&(self->hooks.name = PyObject_GetAttrString(hooks, #name))
#define INTERN(name) &&(self->names.name = PyUnicode_InternFromString(#name))
    if (!(((self->offers && self->streams) || PyErr_NoMemory()) HOOKS(GET_HOOK) NAMES(INTERN))) {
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
    PyMem_Free(self->streams);
    self->offers = NULL;
    self->streams = NULL;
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
