/* A memory copy whose stores can bypass the cache. Optional: without it, dualplane copies with memmove.
 *
 * An ordinary store first fetches the line that it overwrites, from memory or from the core that last read it. libc
 * avoids that only within one very large call, and never for the chunks that a large transfer is cut into.
 */
#define Py_LIMITED_API 0x030A0000
#include <Python.h>
#include <stdint.h>
#include <string.h>

#define LINE 64
#define SHORT 4096          /* below this, the fence costs more than bypassing saves */
#define KEEPS_GIL (1 << 16) /* below this, so does handing the GIL over */

#ifdef __SSE2__
#include <emmintrin.h>

static void copy_past_cache(char *target, const char *source, size_t nbytes) {
    size_t done = -(uintptr_t)target % LINE;
    memcpy(target, source, done);
    for (; done + LINE <= nbytes; done += LINE) {
        const __m128i *from = (const __m128i *)(source + done);
        __m128i *to = (__m128i *)(target + done);
        __m128i a = _mm_loadu_si128(from), b = _mm_loadu_si128(from + 1);
        __m128i c = _mm_loadu_si128(from + 2), d = _mm_loadu_si128(from + 3);
        _mm_stream_si128(to, a);
        _mm_stream_si128(to + 1, b);
        _mm_stream_si128(to + 2, c);
        _mm_stream_si128(to + 3, d);
    }
    memcpy(target + done, source + done, nbytes - done);
    _mm_sfence(); /* such stores are not ordered with the message that announces them */
}
#else
#define copy_past_cache memcpy
#endif

static PyObject *copy(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) {
        PyErr_SetString(PyExc_TypeError, "copy takes two addresses, a size and a flag");
        return NULL;
    }
    char *target = PyLong_AsVoidPtr(args[0]);
    const char *source = PyLong_AsVoidPtr(args[1]);
    size_t nbytes = PyLong_AsSize_t(args[2]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    uintptr_t to = (uintptr_t)target, from = (uintptr_t)source;
    int are_apart = (to > from ? to - from : from - to) >= nbytes;
    PyThreadState *thread = nbytes < KEEPS_GIL ? NULL : PyEval_SaveThread();
    if (args[3] == Py_True && nbytes >= SHORT && are_apart) {
        copy_past_cache(target, source, nbytes);
    } else if (target != source) {
        memmove(target, source, nbytes);
    }
    if (thread != NULL) {
        PyEval_RestoreThread(thread);
    }
    return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL, "copy(target, source, nbytes, past_cache)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dualplane.planes._native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
