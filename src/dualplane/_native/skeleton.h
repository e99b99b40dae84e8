/* What encoder.c and decoder.c share: the constants of codec/skeleton.py, which describes the format. */

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { TENSOR = 0, REFERENCE = 3, SHARED = 4, RECORD = 5, LIST = 10, TUPLE = 11, DICT = 12 };

enum {
    MAX_DEPTH = 250,
    LARGE = 1 << 16,
    PLAIN_LEVELS = 4,
    PLAIN_BYTES = 4096,
    PLAIN_CONTAINERS = 64,
    SHORT_TEXT = 64,
    SHORT_TUPLE = 16,
    RECORD_KEYS = 128,
};

/* msgpack's first bytes. The forms of a family follow each other, from the narrowest to the widest. */
enum {
    FIXMAP = 0x80,
    FIXARRAY = 0x90,
    FIXSTR = 0xa0,
    NIL = 0xc0,
    BOOL_FALSE = 0xc2,
    BOOL_TRUE = 0xc3,
    BIN8 = 0xc4,
    FLOAT64 = 0xcb,
    UINT8 = 0xcc,
    INT8 = 0xd0,
    STR8 = 0xd9,
    ARRAY16 = 0xdc,
    MAP16 = 0xde,
    NEGATIVE_FIXINT = 0xe0,
};

/* Whether it is of a type that msgpack has, and that holds no other object. */
static inline bool is_scalar(PyObject *value) {
    PyTypeObject *type = Py_TYPE(value);
    return type == &PyUnicode_Type || type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type ||
           value == Py_None || type == &PyBytes_Type;
}
