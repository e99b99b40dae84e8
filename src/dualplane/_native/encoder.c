/* Writes a value's tree, byte for byte as codec/writer.py does.
 *
 * It knows scalars, lists, tuples, dicts, ordinary tensors and records that are only a __dict__, and asks the Writer
 * about all else. It words no errors: after any, the walk in Python runs, and finds the path.
 *
 * The Writer may run a user's code, which may change the value. So no borrowed reference is kept across such a call.
 */

#include "skeleton.h"

enum { FAILED = -1, DECLINED = 0, WRITTEN = 1 };
enum { FEW_TENSORS = 2 }; /* These are left to the Writer, since the first of each row is anyway. */

/* Output */

typedef struct {
    uint8_t *data;
    size_t size;
    size_t capacity;
    uint8_t first[PLAIN_BYTES]; /* so that a small value needs no allocation */
} Buffer;

static void open_buffer(Buffer *out) {
    out->data = out->first;
    out->size = 0;
    out->capacity = sizeof out->first;
}

static void close_buffer(Buffer *out) {
    if (out->data != out->first) {
        PyMem_Free(out->data);
    }
}

/* Adds `count` bytes to the buffer, and returns their address. */
static uint8_t *extend(Buffer *out, size_t count) {
    if (count > out->capacity - out->size) {
        size_t capacity = 2 * out->capacity + count;
        uint8_t *data = PyMem_Realloc(out->data == out->first ? NULL : out->data, capacity);
        if (data == NULL) {
            PyErr_NoMemory();
            return NULL;
        }
        if (out->data == out->first) {
            memcpy(data, out->first, out->size);
        }
        out->data = data;
        out->capacity = capacity;
    }
    out->size += count;
    return out->data + out->size - count;
}

/* One byte, and then the lowest `width` bytes of `number`, big-endian. */
static inline int put(Buffer *out, int first, uint64_t number, int width) {
    uint8_t *at = extend(out, 1 + (size_t)width);
    if (at == NULL) {
        return FAILED;
    }
    at[0] = (uint8_t)first;
    for (int index = 1; index <= width; index++) {
        at[index] = (uint8_t)(number >> 8 * (width - index));
    }
    return WRITTEN;
}

static int put_raw(Buffer *out, const void *data, size_t count) {
    uint8_t *at = extend(out, count);
    if (at == NULL) {
        return FAILED;
    }
    memcpy(at, data, count);
    return WRITTEN;
}

/* The narrowest form that holds `number`, of a family whose widths are 1, 2, 4 and 8 bytes. */
static int put_unsigned(Buffer *out, int family, uint64_t number) {
    int form = (number > UINT8_MAX) + (number > UINT16_MAX) + (number > UINT32_MAX);
    return put(out, family + form, number, 1 << form);
}

static int put_integer(Buffer *out, int64_t number) {
    if (number >= -32 && number <= INT8_MAX) {
        return put(out, (int)number, 0, 0);
    }
    if (number > 0) {
        return put_unsigned(out, UINT8, (uint64_t)number);
    }
    int form = (number < INT8_MIN) + (number < INT16_MIN) + (number < INT32_MIN);
    return put(out, INT8 + form, (uint64_t)number, 1 << form);
}

/* The start of an array or a map. */
static int put_count(Buffer *out, int fixed, int family, Py_ssize_t count) {
    if ((uint64_t)count > UINT32_MAX) {
        PyErr_SetString(PyExc_ValueError, "too many items");
        return FAILED;
    }
    if (count < 16) {
        return put(out, fixed + (int)count, 0, 0);
    }
    return count > UINT16_MAX ? put(out, family + 1, (uint64_t)count, 4) : put(out, family, (uint64_t)count, 2);
}

static int put_text(Buffer *out, PyObject *text) {
    PyObject *encoded = NULL;
    Py_ssize_t size;
    const char *data = PyUnicode_AsUTF8AndSize(text, &size);
    if (data == NULL) { /* It has a lone surrogate. */
        PyErr_Clear();
        encoded = PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass");
        if (encoded == NULL) {
            return FAILED;
        }
        data = PyBytes_AsString(encoded);
        size = PyBytes_Size(encoded);
    }
    int status = size < 32 ? put(out, FIXSTR + (int)size, 0, 0) : put_unsigned(out, STR8, (uint64_t)size);
    if (status == WRITTEN) {
        status = put_raw(out, data, (size_t)size);
    }
    Py_XDECREF(encoded);
    return status;
}

/* Declines all but msgpack's own scalars, and a str or bytes of `too_long` or more. */
static int put_scalar(Buffer *out, PyObject *value, Py_ssize_t too_long) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyUnicode_Type) {
        return PyUnicode_GetLength(value) < too_long ? put_text(out, value) : DECLINED;
    }
    if (type == &PyLong_Type) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow || number == INT64_MIN ? DECLINED : put_integer(out, number);
    }
    if (type == &PyFloat_Type) {
        double number = PyFloat_AsDouble(value);
        uint64_t bits;
        memcpy(&bits, &number, sizeof bits);
        return put(out, FLOAT64, bits, 8);
    }
    if (type == &PyBool_Type || value == Py_None) {
        return put(out, value == Py_None ? NIL : value == Py_True ? BOOL_TRUE : BOOL_FALSE, 0, 0);
    }
    if (type != &PyBytes_Type || PyBytes_Size(value) >= too_long) {
        return DECLINED;
    }
    size_t size = (size_t)PyBytes_Size(value);
    return put_unsigned(out, BIN8, size) == FAILED ? FAILED : put_raw(out, PyBytes_AsString(value), size);
}

/* Small plain values */

typedef struct {
    Buffer out;
    int count;
    PyObject *containers[PLAIN_CONTAINERS];
} PlainWalk;

static int put_plain(PlainWalk *walk, PyObject *value, int levels);

static int put_plain_list(PlainWalk *walk, PyObject *list, int levels) {
    Py_ssize_t count = PyList_Size(list);
    int status = count > PLAIN_BYTES ? DECLINED : put_count(&walk->out, FIXARRAY, ARRAY16, count);
    for (Py_ssize_t index = 0; index < count && status == WRITTEN; index++) {
        PyObject *item = Py_XNewRef(PyList_GetItem(list, index));
        status = item == NULL ? DECLINED : put_plain(walk, item, levels);
        Py_XDECREF(item);
    }
    return status;
}

static int put_plain_dict(PlainWalk *walk, PyObject *dict, int levels) {
    Py_ssize_t count = PyDict_Size(dict);
    Py_ssize_t position = 0;
    int status = count > PLAIN_BYTES ? DECLINED : put_count(&walk->out, FIXMAP, MAP16, count);
    for (; count > 0 && status == WRITTEN; count--) {
        PyObject *key, *item;
        if (!PyDict_Next(dict, &position, &key, &item)) {
            return DECLINED;
        }
        Py_INCREF(key);
        Py_INCREF(item);
        status = put_plain(walk, key, 0);
        if (status == WRITTEN) {
            status = put_plain(walk, item, levels);
        }
        Py_DECREF(key);
        Py_DECREF(item);
    }
    return status;
}

static int put_plain(PlainWalk *walk, PyObject *value, int levels) {
    if (walk->out.size >= PLAIN_BYTES) {
        return DECLINED;
    }
    bool is_dict = PyDict_CheckExact(value);
    if (!is_dict && !PyList_CheckExact(value)) {
        return put_scalar(&walk->out, value, PLAIN_BYTES);
    }
    if (levels == 0 || walk->count == PLAIN_CONTAINERS) {
        return DECLINED;
    }
    for (int index = 0; index < walk->count; index++) {
        if (walk->containers[index] == value) { /* Bare msgpack would lose its identity. */
            return DECLINED;
        }
    }
    walk->containers[walk->count++] = value;
    return is_dict ? put_plain_dict(walk, value, levels - 1) : put_plain_list(walk, value, levels - 1);
}

static PyObject *pack_plain(PyObject *module, PyObject *value) {
    PlainWalk walk;
    walk.count = 0;
    open_buffer(&walk.out);
    PyObject *packed;
    if (put_plain(&walk, value, PLAIN_LEVELS) == WRITTEN && walk.out.size <= PLAIN_BYTES) {
        packed = PyBytes_FromStringAndSize((char *)walk.out.data, (Py_ssize_t)walk.out.size);
    } else {
        packed = PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    close_buffer(&walk.out);
    return packed;
}

/* The objects that have been written */

typedef struct {
    PyObject *object; /* Holding it keeps its address taken. */
    size_t start;     /* of its item in the buffer */
    int64_t serial;   /* -1 until it is met again */
} Entry;

typedef struct {
    Entry *entries; /* in the order in which their items were finished */
    uint32_t *slots; /* an open-addressed table, half empty, of positions in `entries` plus one */
    size_t count;
    size_t capacity;
    int64_t serials;
} Memo;

static uint32_t *slot_of(const Memo *memo, PyObject *object) {
    size_t mask = 2 * memo->capacity - 1;
    size_t at = (size_t)(((uint64_t)(uintptr_t)object * 0x9e3779b97f4a7c15u) >> 32) & mask;
    while (memo->slots[at] != 0 && memo->entries[memo->slots[at] - 1].object != object) {
        at = (at + 1) & mask;
    }
    return &memo->slots[at];
}

static Entry *recall(const Memo *memo, PyObject *object) {
    uint32_t position = memo->count ? *slot_of(memo, object) : 0;
    return position ? &memo->entries[position - 1] : NULL;
}

static int grow(Memo *memo) {
    size_t capacity = memo->capacity ? 2 * memo->capacity : 16;
    Entry *entries = capacity > INT32_MAX ? NULL : PyMem_Realloc(memo->entries, capacity * sizeof *entries);
    if (entries != NULL) {
        memo->entries = entries;
        PyMem_Free(memo->slots);
        memo->slots = PyMem_Calloc(2 * capacity, sizeof *memo->slots);
    }
    if (entries == NULL || memo->slots == NULL) {
        PyErr_NoMemory();
        return FAILED;
    }
    memo->capacity = capacity;
    for (size_t index = 0; index < memo->count; index++) {
        *slot_of(memo, entries[index].object) = (uint32_t)index + 1;
    }
    return WRITTEN;
}

static int remember(Memo *memo, PyObject *object, size_t start) {
    if (memo->count == memo->capacity && grow(memo) == FAILED) {
        return FAILED;
    }
    *slot_of(memo, object) = (uint32_t)memo->count + 1;
    memo->entries[memo->count++] = (Entry){Py_NewRef(object), start, -1};
    return WRITTEN;
}

static void forget_all(Memo *memo) {
    for (size_t index = 0; index < memo->count; index++) {
        Py_DECREF(memo->entries[index].object);
    }
    PyMem_Free(memo->entries);
    PyMem_Free(memo->slots);
}

/* Trees */

enum { LAYOUT, IS_CPU, DTYPE, SHAPE, IS_CONTIGUOUS, DATA_PTR, STORAGE_OFFSET, TRAITS }; /* of a tensor */

typedef struct {
    Buffer out;
    Memo memo;
    PyObject *writer;
    /* from Writer.tables */
    PyObject *encoders, *heads, *tensor_type, *strided, *rows, *index, *tensors, *specs, *row_of_tensor;
    PyObject *descriptors[TRAITS];
    PyObject *last_row; /* borrowed from `rows`, which only grows */
    bool shares; /* Every object keeps its identity, and not only those whose kind says so. */
    int depth;
    PyObject *ancestors[MAX_DEPTH];
} Walk;

static int put_item(Walk *walk, PyObject *value);

/* The start of an array of `count` items, the first two of which are these. No second one is nil. */
static int put_start(Buffer *out, Py_ssize_t count, int tag, int64_t second) {
    if (put_count(out, FIXARRAY, ARRAY16, count) == FAILED || put_integer(out, tag) == FAILED) {
        return FAILED;
    }
    return second < 0 ? put(out, NIL, 0, 0) : put_integer(out, second);
}

/* The items of a list or a tuple, from `first` on. */
static int put_items(Walk *walk, PyObject *items, Py_ssize_t first) {
    PyObject *(*get)(PyObject *, Py_ssize_t) = PyList_CheckExact(items) ? PyList_GetItem : PyTuple_GetItem;
    Py_ssize_t count = Py_SIZE(items);
    int status = WRITTEN;
    for (Py_ssize_t index = first; index < count && status == WRITTEN; index++) {
        PyObject *item = Py_XNewRef(get(items, index));
        status = item == NULL ? FAILED : put_item(walk, item);
        Py_XDECREF(item);
    }
    return status;
}

/* `table[key]`, which the Writer's `method` adds if it is missing. */
static PyObject *look_up(Walk *walk, PyObject *table, PyObject *key, const char *method) {
    PyObject *found = PyDict_GetItemWithError(table, key);
    if (found != NULL || PyErr_Occurred()) {
        return Py_XNewRef(found);
    }
    return PyObject_CallMethod(walk->writer, method, "(O)", key);
}

/* Fills `(type, *keys)` and the values. Returns whether the dict is one that may have a head. */
static int take_apart(PyObject *dict, PyTypeObject *type, PyObject *keys, PyObject *values) {
    Py_ssize_t count = Py_SIZE(values);
    Py_ssize_t position = 0;
    bool may_have_head = count > 0 && count <= RECORD_KEYS;
    PyTuple_SetItem(keys, 0, Py_NewRef((PyObject *)type));
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *key, *value;
        if (!PyDict_Next(dict, &position, &key, &value)) {
            PyErr_SetString(PyExc_RuntimeError, "a dict has changed");
            return FAILED;
        }
        may_have_head &= PyUnicode_CheckExact(key);
        PyTuple_SetItem(keys, index + 1, Py_NewRef(key));
        PyTuple_SetItem(values, index, Py_NewRef(value));
    }
    return may_have_head;
}

/* A dict, or the __dict__ of a record of class `type`. Declines a record that has no head. */
static int put_mapping(Walk *walk, PyObject *dict, PyTypeObject *type) {
    Py_ssize_t count = PyDict_Size(dict);
    PyObject *keys = PyTuple_New(count + 1);
    PyObject *values = keys ? PyTuple_New(count) : NULL;
    int may_have_head = values ? take_apart(dict, type, keys, values) : FAILED;
    PyObject *head = NULL;
    if (may_have_head != FAILED) {
        head = may_have_head ? look_up(walk, walk->heads, keys, "head") : Py_NewRef(Py_None);
    }
    int status;
    if (head == NULL) {
        status = FAILED;
    } else if (head != Py_None) {
        status = put_start(&walk->out, 2 + count, RECORD, PyLong_AsLongLong(head));
    } else if (type == &PyDict_Type) {
        status = put_start(&walk->out, 2 + 2 * count, DICT, -1) == FAILED ? FAILED : put_items(walk, keys, 1);
    } else {
        status = DECLINED;
    }
    if (status == WRITTEN) {
        status = put_items(walk, values, 0);
    }
    Py_XDECREF(keys);
    Py_XDECREF(values);
    Py_XDECREF(head);
    return status;
}

static int put_attributes(Walk *walk, PyObject *record) {
    PyObject *dict = PyObject_GenericGetDict(record, NULL);
    if (dict == NULL) {
        return FAILED;
    }
    int status = PyDict_CheckExact(dict) ? put_mapping(walk, dict, Py_TYPE(record)) : DECLINED;
    Py_DECREF(dict);
    return status;
}

/* The node that an encoder makes. It is a list if the value always keeps its identity, and otherwise a tuple. */
static int put_encoded(Walk *walk, PyObject *encode, PyObject *value, bool *keeps_identity) {
    PyObject *node = PyObject_CallFunctionObjArgs(encode, walk->writer, value, NULL);
    if (node == NULL) {
        return FAILED;
    }
    int status = FAILED;
    if (!PyList_CheckExact(node) && !PyTuple_CheckExact(node)) {
        PyErr_SetString(PyExc_TypeError, "a node must be a list or a tuple");
    } else if (put_count(&walk->out, FIXARRAY, ARRAY16, Py_SIZE(node)) == WRITTEN) {
        bool is_tensor = Py_SIZE(node) == 2 && PyTuple_CheckExact(node) && PyObject_Not(PyTuple_GetItem(node, 0));
        *keeps_identity = PyList_CheckExact(node) || (*keeps_identity && !is_tensor); /* A tensor has its index. */
        status = put_items(walk, node, 0);
    }
    Py_DECREF(node);
    return status;
}

/* Tensors. Asking one for a few attributes takes less time than a call of the Writer does. */

static const char *const TRAIT_NAMES[TRAITS] = {
    "layout", "is_cpu", "dtype", "shape", "is_contiguous", "data_ptr", "storage_offset",
};

/* A property or the result of a method. Its descriptor is looked up once a walk, and not once a tensor. */
static PyObject *get_trait(Walk *walk, PyObject *tensor, int at) {
    if (walk->descriptors[at] == NULL) {
        walk->descriptors[at] = PyObject_GetAttrString(walk->tensor_type, TRAIT_NAMES[at]);
    }
    PyObject *descriptor = walk->descriptors[at];
    if (descriptor == NULL || at >= IS_CONTIGUOUS) {
        return descriptor ? PyObject_CallFunctionObjArgs(descriptor, tensor, NULL) : NULL;
    }
    descrgetfunc get = (descrgetfunc)PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get);
    return get ? get(descriptor, tensor, walk->tensor_type) : Py_NewRef(descriptor);
}

/* Declines all but a contiguous CPU tensor that surely has memory. A freed storage leaves its offset as the address. */
static int get_traits(Walk *walk, PyObject *tensor, PyObject **traits) {
    enum { WIDEST_ELEMENT = 16 };
    for (int at = 0; at < TRAITS; at++) {
        traits[at] = get_trait(walk, tensor, at);
        if (traits[at] == NULL) {
            return FAILED;
        }
        PyObject *wanted = at == LAYOUT ? walk->strided : at == IS_CPU || at == IS_CONTIGUOUS ? Py_True : traits[at];
        if (traits[at] != wanted) {
            return DECLINED;
        }
    }
    size_t address = PyLong_AsSize_t(traits[DATA_PTR]);
    size_t offset = PyErr_Occurred() ? 0 : PyLong_AsSize_t(traits[STORAGE_OFFSET]);
    return PyErr_Occurred() ? FAILED : address / WIDEST_ELEMENT > offset;
}

/* The Writer's `(number, spec, row)` for such a tensor, or NULL if there is none yet, or it has no bytes. */
static PyObject *find_row(Walk *walk, PyObject **traits) {
    enum { SPEC_DTYPE = 0, SPEC_SHAPE = 1, SPEC_NBYTES = 4 };
    PyObject *spec = walk->last_row ? PyTuple_GetItem(walk->last_row, 1) : NULL;
    if (spec != NULL && PyTuple_GetItem(spec, SPEC_DTYPE) == traits[DTYPE]) {
        PyObject *shape = PyTuple_GetItem(spec, SPEC_SHAPE);
        bool is_same = PyTuple_Size(shape) == PyTuple_Size(traits[SHAPE]);
        for (Py_ssize_t at = 0; is_same && at < Py_SIZE(shape); at++) { /* Small ints are one object each. */
            is_same = PyTuple_GetItem(shape, at) == PyTuple_GetItem(traits[SHAPE], at);
        }
        if (is_same) {
            return walk->last_row;
        }
    }
    PyObject *key = PyTuple_Pack(4, traits[DTYPE], traits[SHAPE], Py_False, Py_False); /* False is memory format 0. */
    PyObject *row = key ? PyDict_GetItemWithError(walk->rows, key) : NULL;
    Py_XDECREF(key);
    bool has_bytes = row != NULL && PyObject_IsTrue(PyTuple_GetItem(PyTuple_GetItem(row, 1), SPEC_NBYTES)) == 1;
    walk->last_row = has_bytes ? row : NULL;
    return walk->last_row;
}

/* Declines a tensor that has no row, or may be tied to an earlier one. */
static int collect(Walk *walk, PyObject *tensor, PyObject **traits) {
    PyObject *row = find_row(walk, traits);
    if (row == NULL || PyDict_Contains(walk->index, traits[DATA_PTR]) != 0) {
        return PyErr_Occurred() ? FAILED : DECLINED;
    }
    Py_ssize_t count = PyList_Size(walk->tensors);
    PyObject *index = PyLong_FromSsize_t(count);
    bool is_added = index != NULL && PyDict_SetItem(walk->index, traits[DATA_PTR], index) == 0 &&
                    PyList_Append(walk->tensors, tensor) == 0 &&
                    PyList_Append(walk->specs, PyTuple_GetItem(row, 1)) == 0 &&
                    PyList_Append(walk->row_of_tensor, PyTuple_GetItem(row, 0)) == 0;
    Py_XDECREF(index);
    return is_added ? put_start(&walk->out, 2, TENSOR, count) : FAILED;
}

static int put_tensor(Walk *walk, PyObject *tensor) {
    PyObject *traits[TRAITS] = {NULL};
    int status = get_traits(walk, tensor, traits);
    if (status == WRITTEN) {
        status = collect(walk, tensor, traits);
    }
    for (int at = 0; at < TRAITS; at++) {
        Py_XDECREF(traits[at]);
    }
    return status;
}

/* Items */

static int put_node(Walk *walk, PyObject *value, bool *keeps_identity) {
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyDict_Type) {
        return put_mapping(walk, value, type);
    }
    if (type == &PyList_Type || type == &PyTuple_Type) {
        int status = put_start(&walk->out, 2 + Py_SIZE(value), type == &PyList_Type ? LIST : TUPLE, -1);
        return status == FAILED ? FAILED : put_items(walk, value, 0);
    }
    PyObject *encoder = look_up(walk, walk->encoders, (PyObject *)type, "encoder");
    PyObject *is_only_dict = encoder ? PyTuple_GetItem(encoder, 1) : NULL;
    int status = is_only_dict == NULL ? FAILED : is_only_dict == Py_True ? put_attributes(walk, value) : DECLINED;
    if (status == DECLINED) {
        status = put_encoded(walk, PyTuple_GetItem(encoder, 0), value, keeps_identity);
    }
    Py_XDECREF(encoder);
    return status;
}

/* Writes a tuple of a few short scalars, which is not worth remembering. Declines any other. */
static int put_short_tuple(Buffer *out, PyObject *tuple) {
    size_t start = out->size;
    Py_ssize_t count = Py_SIZE(tuple);
    int status = count > SHORT_TUPLE ? DECLINED : put_start(out, 2 + count, TUPLE, -1);
    for (Py_ssize_t index = 0; index < count && status == WRITTEN; index++) {
        status = put_scalar(out, PyTuple_GetItem(tuple, index), SHORT_TEXT);
    }
    if (status == DECLINED) {
        out->size = start;
    }
    return status;
}

static int descend(Walk *walk, PyObject *value, bool *keeps_identity) {
    bool is_endless = walk->depth == MAX_DEPTH;
    for (int level = 0; level < walk->depth; level++) {
        is_endless |= walk->ancestors[level] == value;
    }
    if (is_endless) {
        PyErr_SetString(PyExc_ValueError, "too deep");
        return FAILED;
    }
    walk->ancestors[walk->depth++] = value;
    int status = put_node(walk, value, keeps_identity);
    walk->depth--;
    return status;
}

static int put_item(Walk *walk, PyObject *value) {
    Buffer *out = &walk->out;
    bool is_tensor = (PyObject *)Py_TYPE(value) == walk->tensor_type && PyList_Size(walk->tensors) >= FEW_TENSORS;
    int status = is_tensor ? put_tensor(walk, value) : put_scalar(out, value, walk->shares ? SHORT_TEXT : LARGE);
    if (status == DECLINED && PyTuple_CheckExact(value) && walk->depth < MAX_DEPTH) {
        status = put_short_tuple(out, value);
    }
    if (status != DECLINED) {
        return status;
    }
    Entry *earlier = recall(&walk->memo, value);
    if (earlier != NULL) {
        if (earlier->serial < 0) {
            earlier->serial = walk->memo.serials++;
        }
        return put_start(out, 2, REFERENCE, earlier->serial);
    }
    size_t start = out->size;
    bool keeps_identity = walk->shares;
    status = put_scalar(out, value, LARGE);
    if (status == DECLINED) {
        status = descend(walk, value, &keeps_identity);
    }
    return status == WRITTEN && keeps_identity ? remember(&walk->memo, value, start) : status;
}

static int compare_starts(const void *left, const void *right) {
    size_t first = ((const Entry *)left)->start;
    size_t second = ((const Entry *)right)->start;
    return (first > second) - (first < second);
}

/* The tree, in which each item that was referred to is now wrapped as [SHARED, serial, item]. */
static PyObject *finish(Walk *walk) {
    Buffer *tree = &walk->out;
    Entry *entries = walk->memo.entries;
    if (walk->memo.serials == 0) {
        return PyBytes_FromStringAndSize((char *)tree->data, (Py_ssize_t)tree->size);
    }
    size_t count = 0;
    for (size_t index = 0; index < walk->memo.count; index++) {
        if (entries[index].serial >= 0) {
            Entry shared = entries[index];
            entries[index] = entries[count];
            entries[count++] = shared;
        }
    }
    qsort(entries, count, sizeof *entries, compare_starts);
    Buffer out;
    open_buffer(&out);
    size_t done = 0;
    int status = WRITTEN;
    for (size_t index = 0; index < count && status == WRITTEN; index++) {
        status = put_raw(&out, tree->data + done, entries[index].start - done);
        if (status == WRITTEN) {
            status = put_start(&out, 3, SHARED, entries[index].serial);
        }
        done = entries[index].start;
    }
    PyObject *packed = NULL;
    if (status == WRITTEN && put_raw(&out, tree->data + done, tree->size - done) == WRITTEN) {
        packed = PyBytes_FromStringAndSize((char *)out.data, (Py_ssize_t)out.size);
    }
    close_buffer(&out);
    return packed;
}

static PyObject *write_tree(PyObject *module, PyObject *args) {
    Walk walk;
    PyObject *value;
    int shares;
    if (!PyArg_ParseTuple(args, "OOpO!O!OOO!O!O!O!O!", &value, &walk.writer, &shares, &PyDict_Type, &walk.encoders,
                          &PyDict_Type, &walk.heads, &walk.tensor_type, &walk.strided, &PyDict_Type, &walk.rows,
                          &PyDict_Type, &walk.index, &PyList_Type, &walk.tensors, &PyList_Type, &walk.specs,
                          &PyList_Type, &walk.row_of_tensor)) {
        return NULL;
    }
    walk.shares = shares;
    walk.depth = 0;
    walk.memo = (Memo){0};
    walk.last_row = NULL;
    memset(walk.descriptors, 0, sizeof walk.descriptors);
    open_buffer(&walk.out);
    PyObject *packed = put_item(&walk, value) == WRITTEN ? finish(&walk) : NULL;
    close_buffer(&walk.out);
    forget_all(&walk.memo);
    for (int at = 0; at < TRAITS; at++) {
        Py_XDECREF(walk.descriptors[at]);
    }
    return packed;
}

static PyMethodDef methods[] = {
    {"pack_plain", pack_plain, METH_O, "pack_plain(value)"},
    {"write_tree", write_tree, METH_VARARGS, "write_tree(value, writer, shares, *tables)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "dualplane._native.encoder", NULL, 0, methods};

PyMODINIT_FUNC PyInit_encoder(void) { return PyModule_Create(&definition); }
