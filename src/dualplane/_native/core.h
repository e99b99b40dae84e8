/* What the Python types of the native core share. */
#pragma once
#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "streams.h"

/* In a method table: a function that takes an array of arguments. */
#define FASTCALL(function) (PyCFunction)(void (*)(void))(function), METH_FASTCALL

/* A Ring as a Python object. Its methods keep the GIL until there is a delay. */
typedef struct RingObject {
    PyObject_HEAD
    Ring ring;
    Term *terms;           /* scratch space, with one for each member */
    PyObject *regions;     /* keeps the memory mapped */
    PyObject *on_tick;     /* called with the awaited member, and whether data has moved since the last tick */
    PyObject *on_damage;   /* called with the writer. It raises. */
    PyThreadState *thread; /* while the GIL is released */
    bool (*before_delay)(void *call); /* if set, it runs once before the GIL is released */
    void *call;
} RingObject;

extern PyType_Spec ring_spec, fast_calls_spec;

bool is_ring(PyObject *object);
/* Takes a new reference, or NULL after an error. */
bool has_returned(PyObject *result);
/* After any function of ring.h or streams.h, which may have released it. Passes their result on. */
bool retake_gil(RingObject *self, bool result);
/* These raise and return false or NULL for what is not valid. */
bool has_arguments(Py_ssize_t given, Py_ssize_t wanted);
Combine *kernel_numbered(long number);
/* The tp_dealloc of a type with a tp_clear. */
void free_object(PyObject *self);
