/* Builds a value straight from the bytes of its tree, with the same result as codec/reader.py.
 *
 * It makes scalars, lists, tuples, dicts and simple records, and asks the Reader for all else. Nothing in the bytes is
 * taken on trust. It words no errors: after any, the Reader's own walk runs, and finds the path.
 */

#include "skeleton.h"

typedef struct {
    const uint8_t *at;
    const uint8_t *end;
    Py_ssize_t allowance; /* Each item takes a byte, so all counts together cannot exceed the size of the input. */
    /* Only a tree has these. */
    PyObject *reader;
    PyObject *tensors;
    PyObject *shared;  /* the Reader's values, by serial */
    PyObject *recipes; /* those that the Reader has given, by the number of a head */
} Input;

static PyObject *refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

static const uint8_t *take(Input *in, uint64_t count) {
    if (count > (uint64_t)(in->end - in->at)) {
        refuse("it ends too soon");
        return NULL;
    }
    in->at += count;
    return in->at - count;
}

/* A big-endian number of `width` bytes. */
static inline bool take_number(Input *in, int width, uint64_t *number) {
    const uint8_t *bytes = take(in, (uint64_t)width);
    if (bytes == NULL) {
        return false;
    }
    *number = 0;
    for (int index = 0; index < width; index++) {
        *number = *number << 8 | bytes[index];
    }
    return true;
}

static bool is_next(const Input *in, int fixed, int family) {
    return in->at < in->end && ((*in->at & 0xf0) == fixed || *in->at == family || *in->at == family + 1);
}

/* The count of the array or the map that `is_next`, or -1. */
static Py_ssize_t take_count(Input *in, int family) {
    int first = *in->at++;
    uint64_t count = first & 0x0f;
    if (first >= family && !take_number(in, first == family ? 2 : 4, &count)) {
        return -1;
    }
    if (count > (uint64_t)in->allowance) {
        refuse("it declares more items than it holds");
        return -1;
    }
    in->allowance -= (Py_ssize_t)count;
    return (Py_ssize_t)count;
}

static PyObject *take_text(Input *in, uint64_t size) {
    const char *data = (const char *)take(in, size);
    return data ? PyUnicode_DecodeUTF8(data, (Py_ssize_t)size, "surrogatepass") : NULL;
}

static PyObject *take_bytes(Input *in, uint64_t size) {
    const char *data = (const char *)take(in, size);
    return data ? PyBytes_FromStringAndSize(data, (Py_ssize_t)size) : NULL;
}

static PyObject *take_scalar(Input *in) {
    uint64_t first, number;
    if (!take_number(in, 1, &first)) {
        return NULL;
    }
    if (first < FIXMAP || first >= NEGATIVE_FIXINT) {
        return PyLong_FromLong((int8_t)first);
    }
    if (first >= FIXSTR && first < NIL) {
        return take_text(in, first - FIXSTR);
    }
    if (first == NIL || first == BOOL_FALSE || first == BOOL_TRUE) {
        return Py_NewRef(first == NIL ? Py_None : first == BOOL_TRUE ? Py_True : Py_False);
    }
    if (first == FLOAT64) {
        double real;
        return take_number(in, 8, &number) ? PyFloat_FromDouble(*(double *)memcpy(&real, &number, 8)) : NULL;
    }
    if (first >= UINT8 && first < INT8) {
        return take_number(in, 1 << (first - UINT8), &number) ? PyLong_FromUnsignedLongLong(number) : NULL;
    }
    if (first >= INT8 && first < INT8 + 4) {
        int width = 1 << (first - INT8);
        uint64_t sign = (uint64_t)1 << (8 * width - 1);
        return take_number(in, width, &number) ? PyLong_FromLongLong((int64_t)((number ^ sign) - sign)) : NULL;
    }
    if (first >= STR8 && first < STR8 + 3) {
        return take_number(in, 1 << (first - STR8), &number) ? take_text(in, number) : NULL;
    }
    if (first >= BIN8 && first < BIN8 + 3) {
        return take_number(in, 1 << (first - BIN8), &number) ? take_bytes(in, number) : NULL;
    }
    return refuse("it holds a byte that starts no value here");
}

typedef PyObject *(*Take)(Input *in, int depth);

/* A list or a tuple of the next `count` values. */
static PyObject *take_each(Input *in, Take take_one, int depth, Py_ssize_t count, int tag) {
    PyObject *values = tag == LIST ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t index = 0; values != NULL && index < count; index++) {
        PyObject *value = take_one(in, depth);
        if (value == NULL || (tag == LIST ? PyList_SetItem : PyTuple_SetItem)(values, index, value) < 0) {
            Py_CLEAR(values);
        }
    }
    return values;
}

static PyObject *whole(const Input *in, PyObject *value) {
    if (value != NULL && in->at != in->end) {
        Py_DECREF(value);
        return refuse("it has bytes after its end");
    }
    return value;
}

static bool open_input(Input *in, PyObject *bytes) {
    char *data;
    if (PyBytes_AsStringAndSize(bytes, &data, &in->allowance) < 0) {
        return false;
    }
    in->at = (const uint8_t *)data;
    in->end = in->at + in->allowance;
    return true;
}

/* Plain values */

static PyObject *take_plain(Input *in, int depth) {
    bool is_map = is_next(in, FIXMAP, MAP16);
    if (depth == PLAIN_LEVELS || !(is_map || is_next(in, FIXARRAY, ARRAY16))) {
        return take_scalar(in);
    }
    Py_ssize_t count = take_count(in, is_map ? MAP16 : ARRAY16);
    if (count < 0) {
        return NULL;
    }
    if (!is_map) {
        return take_each(in, take_plain, depth + 1, count, LIST);
    }
    PyObject *dict = PyDict_New();
    for (; dict != NULL && count > 0; count--) {
        PyObject *key = take_scalar(in);
        PyObject *value = key ? take_plain(in, depth + 1) : NULL;
        if (value == NULL || PyDict_SetItem(dict, key, value) < 0) {
            Py_CLEAR(dict);
        }
        Py_XDECREF(key);
        Py_XDECREF(value);
    }
    return dict;
}

/* Leaves what is long or unusual to the Python function of this name, which also words the errors. */
static PyObject *unpack_plain(PyObject *module, PyObject *data) {
    Input in = {0};
    if (PyBytes_CheckExact(data) && PyBytes_Size(data) <= PLAIN_BYTES && open_input(&in, data)) {
        PyObject *value = whole(&in, take_plain(&in, 0));
        if (value != NULL || !PyErr_ExceptionMatches(PyExc_ValueError)) {
            return value;
        }
        PyErr_Clear();
    }
    PyObject *portable = PyImport_ImportModule("dualplane.codec.plain");
    PyObject *value = portable ? PyObject_CallMethod(portable, "portable_unpack_plain", "(O)", data) : NULL;
    Py_XDECREF(portable);
    return value;
}

/* Trees */

static PyObject *take_item(Input *in, int depth);

/* Sets each of `keys` in `target` to the next value. Takes over the reference to `target`. */
static PyObject *fill(Input *in, int depth, PyObject *target, PyObject *keys) {
    bool is_dict = target != NULL && PyDict_CheckExact(target);
    for (Py_ssize_t index = 0; target != NULL && index < Py_SIZE(keys); index++) {
        PyObject *key = PyTuple_GetItem(keys, index);
        PyObject *value = take_item(in, depth);
        if (value == NULL || (is_dict ? PyDict_SetItem : PyObject_GenericSetAttr)(target, key, value) < 0) {
            Py_CLEAR(target);
        }
        Py_XDECREF(value);
    }
    if (is_dict && target != NULL && PyDict_Size(target) != Py_SIZE(keys)) {
        Py_DECREF(target);
        return refuse("two keys are equal");
    }
    return target;
}

/* Follows the recipe `(allocate, class, keys)` of a head. */
static PyObject *take_record(Input *in, int depth, Py_ssize_t count, PyObject *head) {
    PyObject *recipe = Py_XNewRef(PyDict_GetItemWithError(in->recipes, head));
    if (recipe == NULL && !PyErr_Occurred()) {
        recipe = PyObject_CallMethod(in->reader, "recipe", "(O)", head);
        if (recipe != NULL && PyDict_SetItem(in->recipes, head, recipe) < 0) {
            Py_CLEAR(recipe);
        }
    }
    PyObject *keys = recipe ? PyTuple_GetItem(recipe, 2) : NULL;
    PyObject *record = NULL;
    if (keys != NULL && (!PyTuple_CheckExact(keys) || Py_SIZE(keys) != count)) {
        refuse("a record does not fit its head");
    } else if (keys != NULL) {
        PyObject *allocate = PyTuple_GetItem(recipe, 0);
        PyObject *cls = PyTuple_GetItem(recipe, 1);
        if (cls == (PyObject *)&PyDict_Type) {
            record = fill(in, depth, PyDict_New(), keys);
        } else if (PyType_Check(cls) && !PyType_IsSubtype((PyTypeObject *)cls, &PyTuple_Type)) {
            record = fill(in, depth, PyObject_CallFunctionObjArgs(allocate, cls, NULL), keys);
        } else {
            PyObject *values = take_each(in, take_item, depth, count, TUPLE);
            record = values ? PyObject_CallFunctionObjArgs(allocate, cls, values, NULL) : NULL;
            Py_XDECREF(values);
        }
    }
    Py_XDECREF(recipe);
    return record;
}

/* A dict with no head: all keys, and then all values. */
static PyObject *take_dict(Input *in, int depth, Py_ssize_t count) {
    PyObject *keys = take_each(in, take_item, depth, count, TUPLE);
    bool are_scalars = true;
    for (Py_ssize_t index = 0; keys != NULL && index < count; index++) {
        are_scalars &= is_scalar(PyTuple_GetItem(keys, index));
    }
    if (!are_scalars && PyDict_Size(in->shared) > 0) { /* Hashing them might never end. */
        PyObject *checked = PyObject_CallMethod(in->reader, "check_repeats", "(O)", keys);
        if (checked == NULL) {
            Py_CLEAR(keys);
        }
        Py_XDECREF(checked);
    }
    PyObject *dict = keys ? fill(in, depth, PyDict_New(), keys) : NULL;
    Py_XDECREF(keys);
    return dict;
}

static PyObject *take_shared(Input *in, int depth, PyObject *serial) {
    PyObject *value = take_item(in, depth);
    if (value != NULL && PyDict_SetItem(in->shared, serial, value) < 0) {
        Py_CLEAR(value);
    }
    return value;
}

/* The `count` items that follow `[tag, second`, and the value that the whole stands for. */
static PyObject *take_node(Input *in, int depth, Py_ssize_t count, int tag, PyObject *second) {
    bool is_number = PyLong_CheckExact(second);
    if ((tag == TENSOR || tag == REFERENCE) && is_number && count == 0) {
        return PyObject_GetItem(tag == TENSOR ? in->tensors : in->shared, second);
    }
    if (tag == SHARED && is_number && count == 1) {
        return take_shared(in, depth, second);
    }
    if (tag == RECORD && is_number) {
        return take_record(in, depth, count, second);
    }
    if (tag == LIST || tag == TUPLE) {
        return take_each(in, take_item, depth, count, tag);
    }
    if (tag == DICT && count % 2 == 0) {
        return take_dict(in, depth, count / 2);
    }
    PyObject *parts = take_each(in, take_item, depth, count, LIST);
    PyObject *value = parts ? PyObject_CallMethod(in->reader, "build", "iOO", tag, second, parts) : NULL;
    Py_XDECREF(parts);
    return value;
}

static PyObject *take_item(Input *in, int depth) {
    if (!is_next(in, FIXARRAY, ARRAY16)) {
        return take_scalar(in);
    }
    Py_ssize_t count = take_count(in, ARRAY16);
    uint64_t tag;
    if (count < 0 || !take_number(in, 1, &tag)) {
        return NULL;
    }
    if (count < 2 || tag >= FIXMAP || depth > MAX_DEPTH) { /* A SHARED counts, so the Reader may go deeper. */
        return refuse("a node is malformed, or too deep");
    }
    PyObject *second = take_item(in, depth + 1);
    PyObject *value = second ? take_node(in, depth + 1, count - 2, (int)tag, second) : NULL;
    Py_XDECREF(second);
    return value;
}

static PyObject *read_tree(PyObject *module, PyObject *args) {
    Input in;
    PyObject *skeleton;
    Py_ssize_t start;
    if (!PyArg_ParseTuple(args, "SnOOO!O!", &skeleton, &start, &in.reader, &in.tensors, &PyDict_Type, &in.shared,
                          &PyDict_Type, &in.recipes)) {
        return NULL;
    }
    return open_input(&in, skeleton) && take(&in, (uint64_t)start) ? whole(&in, take_item(&in, 0)) : NULL;
}

static PyMethodDef methods[] = {
    {"read_tree", read_tree, METH_VARARGS, "read_tree(skeleton, start, reader, tensors, shared, recipes)"},
    {"unpack_plain", unpack_plain, METH_O, "unpack_plain(data)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dualplane._native.decoder", NULL, 0, methods};

PyMODINIT_FUNC PyInit_decoder(void) { return PyModule_Create(&definition); }
