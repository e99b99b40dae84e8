/* The Python type `Ring`, and what happens to the GIL, signals and timeouts while it waits. */
#include "core.h"

#include <structmember.h>

static RingObject *object_of(Ring *ring) { return (RingObject *)((char *)ring - offsetof(RingObject, ring)); }

bool retake_gil(RingObject *self, bool result) {
    if (self->thread != NULL) {
        PyEval_RestoreThread(self->thread);
        self->thread = NULL;
    }
    return result;
}

bool ring_on_delay(Ring *ring) {
    RingObject *self = object_of(ring);
    if (self->thread != NULL) {
        return true;
    }
    bool (*before_delay)(void *) = self->before_delay;
    self->before_delay = NULL;
    if (before_delay != NULL && !before_delay(self->call)) {
        return false;
    }
    self->thread = PyEval_SaveThread();
    return true;
}

bool ring_on_tick(Ring *ring, int awaited) {
    RingObject *self = object_of(ring);
    if (!retake_gil(self, true) || PyErr_CheckSignals() < 0) {
        return false;
    }
    if (awaited != NOBODY) {
        PyObject *has_progressed = ring->has_progressed ? Py_True : Py_False;
        ring->has_progressed = false;
        if (!has_returned(PyObject_CallFunction(self->on_tick, "iO", awaited, has_progressed))) {
            return false;
        }
    }
    return ring_on_delay(ring);
}

bool ring_on_damage(Ring *ring, int writer) {
    RingObject *self = object_of(ring);
    retake_gil(self, true);
    Py_XDECREF(PyObject_CallFunction(self->on_damage, "i", writer));
    return false;
}

/* Arguments */

static bool parse_peer(const RingObject *self, PyObject *number, int *member) {
    long value = PyLong_AsLong(number);
    if (!PyErr_Occurred() && (value < 0 || value >= self->ring.members || value == self->ring.member)) {
        PyErr_Format(PyExc_ValueError, "%ld is not another member of this ring", value);
    }
    *member = (int)value;
    return !PyErr_Occurred();
}

static bool fits(const RingObject *self, Py_ssize_t nbytes) {
    if (!PyErr_Occurred() && (size_t)nbytes > self->ring.capacity) {
        PyErr_Format(PyExc_ValueError, "%zd bytes do not fit this ring", nbytes);
    }
    return !PyErr_Occurred();
}

/* From a list of addresses and lengths, by turns. The caller frees `spans->spans`. */
static bool parse_spans(PyObject *numbers, Spans *spans) {
    spans->count = PyList_Size(numbers) / 2;
    Span *all = PyMem_New(Span, spans->count);
    spans->spans = all;
    if (all == NULL) {
        return PyErr_NoMemory();
    }
    for (size_t index = 0, end = 0; index < spans->count; index++) {
        end += PyLong_AsSize_t(PyList_GetItem(numbers, 2 * index + 1));
        all[index] = (Span){PyLong_AsVoidPtr(PyList_GetItem(numbers, 2 * index)), end};
    }
    return !PyErr_Occurred();
}

static size_t length_of(Spans all) { return all.count ? all.spans[all.count - 1].end : 0; }

/* Methods */

static PyObject *none_if(bool is_done) { return is_done ? Py_NewRef(Py_None) : NULL; }

static PyObject *send(RingObject *self, PyObject *const *args, Py_ssize_t given) {
    int reader;
    char *frame;
    Py_ssize_t nbytes;
    if (!has_arguments(given, 2) || !parse_peer(self, args[0], &reader)) {
        return NULL;
    }
    if (PyBytes_AsStringAndSize(args[1], &frame, &nbytes) < 0 || !fits(self, nbytes)) {
        return NULL;
    }
    return none_if(retake_gil(self, ring_send(&self->ring, reader, FRAME, 0, frame, nbytes, self->ring.capacity)));
}

static PyObject *recv(RingObject *self, PyObject *number) {
    Ring *ring = &self->ring;
    int writer;
    Message message;
    if (!parse_peer(self, number, &writer)) {
        return NULL;
    }
    bool has_come = ring_peek(ring, writer, &message);
    while (has_come && message.kind == OFFER) { /* its writer is about to miss, since this rank has made none */
        ring_release(ring, writer);
        has_come = ring_peek(ring, writer, &message);
    }
    if (!retake_gil(self, has_come && (message.kind == FRAME || ring_on_damage(ring, writer)))) {
        return NULL;
    }
    PyObject *frame = PyBytes_FromStringAndSize(message.body, message.nbytes);
    ring_release(ring, writer);
    return frame;
}

static PyObject *reserve(RingObject *self, PyObject *number) {
    Py_ssize_t nbytes = PyLong_AsSsize_t(number);
    char *room = fits(self, nbytes) ? ring_reserve(&self->ring, nbytes, self->ring.capacity) : NULL;
    return retake_gil(self, room != NULL) ? PyLong_FromVoidPtr(room) : NULL;
}

static PyObject *post(RingObject *self, PyObject *const *args, Py_ssize_t given) {
    int reader;
    if (!has_arguments(given, 2) || !parse_peer(self, args[0], &reader)) {
        return NULL;
    }
    Py_ssize_t nbytes = PyLong_AsSsize_t(args[1]);
    return none_if(fits(self, nbytes) && retake_gil(self, ring_post(&self->ring, reader, CHUNK, 0, nbytes)));
}

static PyObject *peek(RingObject *self, PyObject *const *args, Py_ssize_t given) {
    int writer;
    Message message;
    if (!has_arguments(given, 2) || !parse_peer(self, args[0], &writer)) {
        return NULL;
    }
    Py_ssize_t nbytes = PyLong_AsSsize_t(args[1]);
    bool has_come = fits(self, nbytes) && retake_gil(self, ring_peek_chunk(&self->ring, writer, nbytes, &message));
    return has_come ? PyLong_FromVoidPtr((void *)message.body) : NULL;
}

static PyObject *release(RingObject *self, PyObject *number) {
    int writer;
    if (!parse_peer(self, number, &writer)) {
        return NULL;
    }
    ring_release(&self->ring, writer);
    return Py_NewRef(Py_None);
}

static PyObject *reduce(RingObject *self, PyObject *args) {
    Reduction reduction = {0};
    PyObject *share, *total;
    long kernel;
    int is_cold;
    if (!PyArg_ParseTuple(args, "lO!O!diip", &kernel, &PyList_Type, &share, &PyList_Type, &total, &reduction.scale,
                          &reduction.divisor, &reduction.receiver, &is_cold)) {
        return NULL;
    }
    reduction.is_cold = is_cold;
    reduction.combine = kernel_numbered(kernel);
    if (reduction.combine != NULL && parse_spans(share, &reduction.share) && parse_spans(total, &reduction.total)) {
        size_t nbytes = length_of(reduction.share);
        bool receives = reduction.receiver == EVERYONE || reduction.receiver == self->ring.member;
        if (receives && length_of(reduction.total) != nbytes) {
            PyErr_SetString(PyExc_ValueError, "a share and its total differ in length");
        } else if (nbytes) {
            retake_gil(self, stream_reduce(&self->ring, &reduction, self->terms));
        }
    }
    PyMem_Free((void *)reduction.share.spans);
    PyMem_Free((void *)reduction.total.spans);
    return none_if(!PyErr_Occurred());
}

static PyObject *take_waits(RingObject *self, PyObject *nothing) {
    PyObject *waits = PyList_New(self->ring.members);
    for (int member = 0; waits != NULL && member < self->ring.members; member++) {
        PyObject *seconds = PyFloat_FromDouble(ring_take_wait(&self->ring, member) * 1e-9);
        if (seconds == NULL || PyList_SetItem(waits, member, seconds) < 0) {
            Py_CLEAR(waits);
        }
    }
    return waits;
}

static PyObject *wake(RingObject *self, PyObject *nothing) {
    ring_wake(&self->ring);
    return Py_NewRef(Py_None);
}

/* Life */

static bool open_ring(RingObject *self, int member, size_t capacity, size_t piece) {
    int members = (int)PyTuple_Size(self->regions);
    bool is_piece = piece > 0 && piece % (2 * CACHE_LINE) == 0 && piece <= capacity / 4;
    if (member < 0 || member >= members || !is_piece || capacity % CACHE_LINE || capacity > INT32_MAX) {
        return PyErr_Format(PyExc_ValueError, "no ring has a capacity of %zu and pieces of %zu", capacity, piece);
    }
    char **addresses = PyMem_New(char *, members);
    self->terms = PyMem_New(Term, members);
    for (int each = 0; addresses != NULL && each < members && !PyErr_Occurred(); each++) {
        PyObject *address = PyObject_CallMethod(PyTuple_GetItem(self->regions, each), "data_ptr", NULL);
        addresses[each] = address == NULL ? NULL : PyLong_AsVoidPtr(address);
        Py_XDECREF(address);
    }
    bool has_memory = addresses != NULL && self->terms != NULL;
    if (!PyErr_Occurred() && !(has_memory && ring_open(&self->ring, addresses, members, member, capacity, piece))) {
        PyErr_NoMemory();
    }
    PyMem_Free(addresses);
    return !PyErr_Occurred();
}

static PyObject *new_ring(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *regions, *on_tick, *on_damage;
    int member;
    Py_ssize_t capacity, piece;
    if (!PyArg_ParseTuple(args, "O!innOO", &PyTuple_Type, &regions, &member, &capacity, &piece, &on_tick, &on_damage)) {
        return NULL;
    }
    RingObject *self = (RingObject *)PyType_GenericAlloc(type, 0);
    if (self == NULL) {
        return NULL;
    }
    self->regions = Py_NewRef(regions);
    self->on_tick = Py_NewRef(on_tick);
    self->on_damage = Py_NewRef(on_damage);
    if (!open_ring(self, member, capacity, piece)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

bool is_ring(PyObject *object) { return PyType_GetSlot(Py_TYPE(object), Py_tp_new) == new_ring; }

static int traverse(RingObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)self));
    Py_VISIT(self->regions);
    Py_VISIT(self->on_tick);
    Py_VISIT(self->on_damage);
    return 0;
}

static int clear(RingObject *self) {
    ring_close(&self->ring);
    PyMem_Free(self->terms);
    self->terms = NULL;
    Py_CLEAR(self->regions);
    Py_CLEAR(self->on_tick);
    Py_CLEAR(self->on_damage);
    return 0;
}

static PyMethodDef methods[] = {
    {"send", FASTCALL(send), NULL},
    {"recv", (PyCFunction)recv, METH_O, NULL},
    {"reserve", (PyCFunction)reserve, METH_O, NULL},
    {"post", FASTCALL(post), NULL},
    {"peek", FASTCALL(peek), NULL},
    {"release", (PyCFunction)release, METH_O, NULL},
    {"reduce", (PyCFunction)reduce, METH_VARARGS, NULL},
    {"take_waits", (PyCFunction)take_waits, METH_NOARGS, NULL},
    {"wake", (PyCFunction)wake, METH_NOARGS, NULL},
    {NULL},
};

static PyMemberDef members[] = {{"moved", T_ULONGLONG, offsetof(RingObject, ring.moved), READONLY, NULL}, {NULL}};

static PyType_Slot slots[] = {
    {Py_tp_new, new_ring},
    {Py_tp_dealloc, free_object},
    {Py_tp_traverse, traverse},
    {Py_tp_clear, clear},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec ring_spec = {"dualplane._native.core.Ring", sizeof(RingObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
                         slots};
