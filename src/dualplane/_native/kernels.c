/* A memory copy whose stores can bypass the cache, and a sum of many arrays in one pass.
 * Optional: without them, dualplane copies with memmove and adds with torch.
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
#define AHEAD 1536          /* the processor's own prefetching stops at each page's end */
#define KEEPS_GIL (1 << 16) /* below this, so does handing the GIL over */

#ifdef __SSE2__
#include <emmintrin.h>

static void copy_past_cache(char *target, const char *source, size_t nbytes) {
    size_t done = -(uintptr_t)target % LINE;
    memcpy(target, source, done);
    for (; done + LINE <= nbytes; done += LINE) {
        const __m128i *from = (const __m128i *)(source + done);
        __m128i *to = (__m128i *)(target + done);
        _mm_prefetch((const char *)((uintptr_t)from + AHEAD), _MM_HINT_T0);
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

#define MOST_TERMS 64

/* Every term of a line is read before the line is written, so the target may be one of the terms. */
#define DEFINE_SUM(name, real)                                                                \
    static void name(char *target, const char *const *terms, int count, size_t nbytes) {      \
        typedef real lanes __attribute__((vector_size(16), aligned(1), may_alias));           \
        size_t done = 0;                                                                      \
        for (; done + LINE <= nbytes; done += LINE) {                                         \
            const lanes *from = (const lanes *)(terms[0] + done);                             \
            lanes a = from[0], b = from[1], c = from[2], d = from[3];                         \
            for (int term = 1; term < count; term++) {                                        \
                from = (const lanes *)(terms[term] + done);                                   \
                a += from[0], b += from[1], c += from[2], d += from[3];                       \
            }                                                                                 \
            lanes *to = (lanes *)(target + done);                                             \
            to[0] = a, to[1] = b, to[2] = c, to[3] = d;                                       \
        }                                                                                     \
        for (; done < nbytes; done += sizeof(real)) {                                         \
            real total = *(const real *)(terms[0] + done);                                    \
            for (int term = 1; term < count; term++) {                                        \
                total += *(const real *)(terms[term] + done);                                 \
            }                                                                                 \
            *(real *)(target + done) = total;                                                 \
        }                                                                                     \
    }

DEFINE_SUM(sum_floats, float)
DEFINE_SUM(sum_doubles, double)

static PyObject *add_up(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    const char *terms[MOST_TERMS];
    int count = (int)given - 3;
    if (count < 1 || count > MOST_TERMS) {
        PyErr_SetString(PyExc_TypeError, "add_up takes an address, a size, a flag, and 1 to 64 more addresses");
        return NULL;
    }
    char *target = PyLong_AsVoidPtr(args[0]);
    size_t nbytes = PyLong_AsSize_t(args[1]);
    for (int term = 0; term < count; term++) {
        terms[term] = PyLong_AsVoidPtr(args[3 + term]);
    }
    if (PyErr_Occurred()) {
        return NULL;
    }
    PyThreadState *thread = nbytes < KEEPS_GIL ? NULL : PyEval_SaveThread();
    (args[2] == Py_True ? sum_doubles : sum_floats)(target, terms, count, nbytes);
    if (thread != NULL) {
        PyEval_RestoreThread(thread);
    }
    return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"add_up", (PyCFunction)(void (*)(void))add_up, METH_FASTCALL, "add_up(target, nbytes, are_doubles, *terms)"},
    {"copy", (PyCFunction)(void (*)(void))copy, METH_FASTCALL, "copy(target, source, nbytes, past_cache)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dualplane._native.kernels", NULL, 0, methods};

PyMODINIT_FUNC PyInit_kernels(void) { return PyModule_Create(&definition); }
