/* What each call of fast_path.h does with its operands. */
#include "fast_path.h"

#define WIDEST_ELEMENT 16
#define FORM_MARK 0xC1 /* the one byte that starts no msgpack value */

/* A contiguous CPU tensor whose memory is its value. */
typedef struct {
    char *data;
    PyObject *alone; /* a tuple of it, which is the cheapest way to call its methods */
    PyObject *dtype, *shape;
} Operand;

/* fast_path.py: TensorPlan.pack */
typedef struct {
    uint64_t signature, nbytes;
    int32_t kernel, divisor;
    bool is_inline, is_cold;
} Plan;

/* fast_path.py: _plan_form. It starts a payload that is a tensor, and its dtype and shape follow. */
typedef struct {
    uint8_t mark;
    bool is_inline, is_cold;
    uint32_t length; /* with the dtype and the shape */
    uint64_t nbytes; /* of the tensor, which come next if it is inline, and are otherwise streamed */
} Form;

/* Tensors */

/* The caller frees the operand either way. A tensor with no storage, such as a sparse one, raises. */
static bool inspect(FastCalls *self, PyObject *tensor, Operand *operand) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    bool is_plain = (type == self->hooks.tensor_type || type == self->hooks.parameter_type)
                    && is_same(PyObject_GetAttr(tensor, self->names.is_cpu), Py_True)
                    && (operand->alone = PyTuple_Pack(1, tensor)) != NULL
                    && is_same(PyObject_Call(self->hooks.is_contiguous, operand->alone, NULL), Py_True)
                    && is_same(PyObject_Call(self->hooks.is_neg, operand->alone, NULL), Py_False)
                    && (operand->dtype = PyObject_GetAttr(tensor, self->names.dtype)) != NULL
                    && (operand->shape = PyObject_GetAttr(tensor, self->names.shape)) != NULL;
    uintptr_t address = is_plain ? to_number(PyObject_Call(self->hooks.data_ptr, operand->alone, NULL)) : 0;
    if (address == 0 || PyErr_Occurred()) {
        return false;
    }
    /* In a storage that was freed, the address is only the offset. */
    size_t offset = to_number(PyObject_Call(self->hooks.storage_offset, operand->alone, NULL));
    operand->data = (char *)address;
    return !PyErr_Occurred() && address > offset * WIDEST_ELEMENT;
}

static void free_operand(Operand *operand) {
    Py_XDECREF(operand->alone);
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
static bool mark_written(FastCalls *self, const Operand *operand) {
    return has_returned(PyObject_CallFunctionObjArgs(self->hooks.mark_written, operand->alone, NULL));
}

static bool has_length(FastCalls *self, int member, size_t nbytes) {
    return self->offers[member].nbytes == nbytes || ring_on_damage(&self->ring->ring, member);
}

/* all_gather */

/* A tensor's form, with its bytes if they are inline. */
static PyObject *pack_tensor(FastCalls *self, const Operand *operand) {
    PyObject *packed = PyObject_CallFunctionObjArgs(self->hooks.plan_form, operand->dtype, operand->shape, NULL);
    if (packed == NULL || packed == Py_None) {
        Py_XDECREF(packed);
        return NULL;
    }
    Form form;
    memcpy(&form, PyBytes_AsString(packed), sizeof form);
    if (form.is_inline) {
        PyBytes_ConcatAndDel(&packed, PyBytes_FromStringAndSize(operand->data, form.nbytes));
    }
    return packed;
}

static bool read_form(FastCalls *self, int member, Form *form) {
    const Message *offer = &self->offers[member];
    *form = (Form){0};
    memcpy(form, offer->body, least(sizeof *form, offer->nbytes));
    bool is_whole = sizeof *form < form->length && form->length <= offer->nbytes
                    && offer->nbytes - form->length == (form->is_inline ? form->nbytes : 0);
    return is_whole || ring_on_damage(&self->ring->ring, member);
}

/* A new tensor for a member's. It is filled if that is inline, and otherwise its stream is noted. */
static PyObject *receive_tensor(FastCalls *self, int member, const Form *form) {
    const char *body = self->offers[member].body;
    Py_ssize_t described = form->length - sizeof *form;
    unsigned long long nbytes = form->nbytes;
    PyObject *tensor = PyObject_CallFunction(self->hooks.allocate_form, "y#K", body + sizeof *form, described, nbytes);
    char *data = tensor ? (char *)to_number(PyObject_CallFunctionObjArgs(self->hooks.data_ptr, tensor, NULL)) : NULL;
    if (data == NULL && nbytes && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_RuntimeError, "torch.empty made a tensor with no memory, as under FakeTensorMode");
    }
    if (PyErr_Occurred()) {
        Py_CLEAR(tensor);
    } else if (form->is_inline) {
        copy_bytes(data, body + form->length, nbytes, false);
    } else {
        self->streams[member].target = data;
    }
    return tensor;
}

/* What a member has offered. With `kept`, that stands for it and is not copied. */
static PyObject *receive(FastCalls *self, int member, PyObject *kept) {
    const Message *offer = &self->offers[member];
    Form form;
    self->streams[member] = (Stream){0};
    if (offer->nbytes == 0 || (uint8_t)offer->body[0] != FORM_MARK) {
        return PyBytes_FromStringAndSize(offer->body, offer->nbytes);
    }
    if (!read_form(self, member, &form)) {
        return NULL;
    }
    self->streams[member] = (Stream){NULL, form.is_inline ? 0 : form.nbytes, form.is_cold};
    return kept ? Py_NewRef(kept) : receive_tensor(self, member, &form);
}

/* Each member in turn streams its tensor, unless that was inline. */
static bool run_streams(FastCalls *self, char *own) {
    Ring *ring = &self->ring->ring;
    for (int member = 0; member < ring->members; member++) {
        const Stream *stream = &self->streams[member];
        char *data = member == ring->member ? own : stream->target;
        if (!stream_broadcast(ring, member, data, stream->nbytes, stream->is_cold)) {
            return false;
        }
    }
    const Stream *copy = &self->streams[ring->member];
    if (copy->target != NULL) {
        copy_bytes(copy->target, own, copy->nbytes, copy->is_cold);
    }
    return true;
}

static PyObject *gather(Call *call, PyObject *detail, PyObject *payload, char *data, PyObject *kept) {
    FastCalls *self = call->self;
    Ring *ring = &self->ring->ring;
    char *body;
    Py_ssize_t nbytes;
    if (PyBytes_AsStringAndSize(payload, &body, &nbytes) < 0 || (size_t)nbytes > ring->piece) {
        return NULL;
    }
    PyObject *signature = PyObject_CallFunctionObjArgs(self->hooks.plan_gather, call->label, call->name, detail, NULL);
    if (signature == NULL || !agree(call, to_number(signature), body, nbytes)) {
        return NULL;
    }
    PyObject *values = PyList_New(ring->members);
    for (int member = 0; values != NULL && member < ring->members; member++) {
        PyObject *value = receive(self, member, member == ring->member ? kept : NULL);
        if (value == NULL || PyList_SetItem(values, member, value) < 0) {
            Py_CLEAR(values);
        }
    }
    release_offers(self);
    if (values != NULL && !retake_gil(self->ring, run_streams(self, data))) {
        Py_CLEAR(values);
    }
    return values;
}

PyObject *make_all_gather(Call *call, PyObject *detail, PyObject *value, bool copies_own) {
    if (PyBytes_CheckExact(value)) {
        return gather(call, detail, value, NULL, NULL);
    }
    Operand operand = {0};
    PyObject *payload = inspect(call->self, value, &operand) ? pack_tensor(call->self, &operand) : NULL;
    PyObject *values = payload ? gather(call, detail, payload, operand.data, copies_own ? NULL : value) : NULL;
    Py_XDECREF(payload);
    free_operand(&operand);
    return values;
}

/* broadcast */

static bool broadcast_operand(Call *call, const Operand *operand, PyObject *src) {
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
    return (is_root || mark_written(self, operand))
           && (plan.is_inline
               || retake_gil(self->ring, stream_broadcast(ring, root, operand->data, plan.nbytes, plan.is_cold)));
}

PyObject *make_broadcast(Call *call, PyObject *tensor, PyObject *src) {
    Operand operand = {0};
    bool is_done = inspect(call->self, tensor, &operand) && broadcast_operand(call, &operand, src);
    free_operand(&operand);
    return is_done ? Py_NewRef(tensor) : NULL;
}

/* all_reduce */

static bool reduce_operand(Call *call, const Plan *plan, char *share, const Operand *out) {
    char *total = out->data;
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

PyObject *make_all_reduce(Call *call, PyObject *tensor, PyObject *op, PyObject *out) {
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
        if (!fits || !reduce_operand(call, &plan, share.data, result == tensor ? &share : &total)) {
            Py_CLEAR(result);
        }
    }
    free_operand(&share);
    free_operand(&total);
    return result;
}
