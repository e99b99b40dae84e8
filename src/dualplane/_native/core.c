/* The module `dualplane._native.core`. core.pyi documents it. */
#include "core.h"

#define KEEPS_GIL (1 << 16) /* below this many bytes, handing the GIL over costs more than it is worth */
#define MOST_TERMS 64

bool has_arguments(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", wanted, given);
    }
    return given == wanted;
}

bool has_returned(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

Combine *kernel_numbered(long number) {
    if (0 <= number && number < KERNEL_COUNT) {
        return KERNELS[number].combine;
    }
    PyErr_Format(PyExc_ValueError, "there is no kernel %ld", number);
    return NULL;
}

void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    ((inquiry)PyType_GetSlot(type, Py_tp_clear))(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

static PyObject *copy(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    if (!has_arguments(given, 4)) {
        return NULL;
    }
    char *target = PyLong_AsVoidPtr(args[0]);
    const char *source = PyLong_AsVoidPtr(args[1]);
    size_t nbytes = PyLong_AsSize_t(args[2]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    PyThreadState *thread = nbytes < KEEPS_GIL ? NULL : PyEval_SaveThread();
    copy_bytes(target, source, nbytes, args[3] == Py_True);
    if (thread != NULL) {
        PyEval_RestoreThread(thread);
    }
    return Py_NewRef(Py_None);
}

static PyObject *combine(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Term terms[MOST_TERMS];
    int count = (int)given - 4;
    if (count < 1 || count > MOST_TERMS) {
        return PyErr_Format(PyExc_TypeError, "combine takes 1 to %d terms", MOST_TERMS);
    }
    Combine *kernel = kernel_numbered(PyLong_AsLong(args[0]));
    char *target = PyLong_AsVoidPtr(args[1]);
    size_t nbytes = PyLong_AsSize_t(args[2]);
    double scale = PyFloat_AsDouble(args[3]);
    for (int term = 0; term < count; term++) {
        terms[term] = (Term){PyLong_AsVoidPtr(args[4 + term]), scale};
    }
    if (PyErr_Occurred()) {
        return NULL;
    }
    PyThreadState *thread = nbytes < KEEPS_GIL ? NULL : PyEval_SaveThread();
    kernel(target, terms, count, nbytes, 1);
    if (thread != NULL) {
        PyEval_RestoreThread(thread);
    }
    return Py_NewRef(Py_None);
}

static PyObject *kernel_names(PyObject *module, PyObject *nothing) {
    PyObject *names = PyList_New(KERNEL_COUNT);
    for (int number = 0; names != NULL && number < KERNEL_COUNT; number++) {
        PyObject *name = PyUnicode_FromString(KERNELS[number].name);
        if (name == NULL || PyList_SetItem(names, number, name) < 0) {
            Py_CLEAR(names);
        }
    }
    return names;
}

static PyObject *region_bytes(PyObject *module, PyObject *args) {
    int members;
    Py_ssize_t capacity;
    if (!PyArg_ParseTuple(args, "in", &members, &capacity)) {
        return NULL;
    }
    return PyLong_FromSize_t(ring_region_bytes(members, capacity));
}

static bool add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    bool is_added = type != NULL && PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    return is_added;
}

static PyMethodDef functions[] = {
    {"combine", FASTCALL(combine), NULL},
    {"copy", FASTCALL(copy), NULL},
    {"kernel_names", kernel_names, METH_NOARGS, NULL},
    {"region_bytes", region_bytes, METH_VARARGS, NULL},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "dualplane._native.core",
                                        .m_methods = functions};

PyMODINIT_FUNC PyInit_core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL && !(add_type(module, &ring_spec) && add_type(module, &fast_calls_spec))) {
        Py_CLEAR(module);
    }
    return module;
}
