#include "arguments.h"

#include "maps.h"
#include "scalars.h"
#include "tensors.h"

static int pack_bytes(Call *call, const Field *field, PyObject *value, char *to) {
  Py_buffer given;
  if (PyObject_GetBuffer(value, &given, PyBUF_SIMPLE)) return wrong_type(call, field, value, "bytes");
  const Py_ssize_t size = given.len;
  if (size == field->size) memcpy(to, given.buf, (size_t)size);
  PyBuffer_Release(&given);
  if (size == field->size) return 0;
  return refuse(call, field, PyExc_ValueError, "takes %d bytes, not %zd", field->size, size);
}

/* Packing can run Python, which could take the item out of its container. */
static int pack_item(Call *call, const Field *field, PyObject *item, char *to) {
  const int failed = pack_value(call, field, Py_NewRef(item), to);
  Py_DECREF(item);
  return failed;
}

static int pack_array(Call *call, const Field *field, PyObject *value, char *to) {
  if (!PyTuple_Check(value) && !PyList_Check(value)) {
    return PyBytes_Check(value) ? pack_bytes(call, field, value, to)
                                : wrong_type(call, field, value, "a tuple or a list");
  }
  if (PySequence_Size(value) != field->members) {
    return refuse(call, field, PyExc_TypeError, "has %d items, and got %zd", field->members,
                  PySequence_Size(value));
  }
  for (int i = 0; i < field->members; i++) {
    PyObject *item = (PyTuple_Check(value) ? PyTuple_GetItem : PyList_GetItem)(value, i);
    if (!item || pack_item(call, field + 1, item, to + i * field[1].size)) return -1;
  }
  return 0;
}

static int unknown_field(Call *call, const Field *field, PyObject *value) {
  PyObject *names = PyList_New(0), *key = NULL;
  const Field *member = field + 1;
  for (int i = 0; names && i < field->members; i++, member += member->span) {
    PyList_Append(names, member->name);
  }
  for (Py_ssize_t at = 0; names && PyDict_Next(value, &at, &key, NULL);) {
    if (key == Py_Ellipsis || PySequence_Contains(names, key)) continue;
    refuse(call, field, PyExc_TypeError, "has %d fields, and got %zd: %R is not one of %R",
           field->members, PyDict_Size(value), key, names);
    break;
  }
  Py_XDECREF(names);
  return PyErr_Occurred() ? -1 : 0;
}

static int pack_by_name(Call *call, const Field *field, PyObject *value, char *to) {
  PyObject *rest = PyDict_GetItem(value, Py_Ellipsis);
  if (rest && !(PyLong_Check(rest) && PyObject_Not(rest) == 1)) {
    return refuse(call, field, PyExc_ValueError, "takes `...: 0` for the fields that are left out");
  }
  const Py_ssize_t given = PyDict_Size(value) - (rest != NULL);
  if (field->kind == UNION && (given > 1 || (!given && !rest))) {
    return refuse(call, field, PyExc_TypeError, "takes one of its members, and got %zd", given);
  }
  Py_ssize_t found = 0;
  const Field *member = field + 1;
  for (int i = 0; i < field->members; i++, member += member->span) {
    PyObject *item = PyDict_GetItem(value, member->name);
    if (!item && !rest && field->kind == STRUCT) { /* a misspelt name is the likelier fault */
      return unknown_field(call, field, value) ?: refuse(call, member, PyExc_TypeError, "is missing");
    }
    if (item && (found++, pack_item(call, member, item, to + member->offset))) return -1;
  }
  return found == given ? 0 : unknown_field(call, field, value);
}

static int pack_record(Call *call, const Field *field, PyObject *value, char *to) {
  if (PyDict_Check(value)) return pack_by_name(call, field, value, to);
  if (PyBytes_Check(value)) return pack_bytes(call, field, value, to);
  if (field->kind == UNION) return wrong_type(call, field, value, "a dict of one member");
  if (!PyTuple_Check(value)) return wrong_type(call, field, value, "a dict or a tuple");
  if (PyTuple_Size(value) != field->members) {
    return refuse(call, field, PyExc_TypeError, "has %d fields, and got %zd", field->members,
                  PyTuple_Size(value));
  }
  const Field *member = field + 1;
  for (int i = 0; i < field->members; i++, member += member->span) {
    if (pack_value(call, member, PyTuple_GetItem(value, i), to + member->offset)) return -1;
  }
  return 0;
}

static int pack_derived(Call *call, const Field *field, PyObject *value, char *to) {
  int64_t found;
  PyObject *number = measure(call, field, value, &found) ? NULL : PyLong_FromLongLong(found);
  const int failed = number ? pack_scalar(call, field, number, to) : -1;
  Py_XDECREF(number);
  return failed;
}

/* A sequence reads even its own tensors at each call, so that it never holds a stale address. */
static bool waits_for_a_call(const Field *field, PyObject *value) {
  if (field->kind == POINTER) return value != Py_None && Py_TYPE(value) != vocabulary.address;
  return is_input(value) || field->kind == TENSOR_MAP || field->kind == EXTENT || field->kind == STRIDE;
}

static int postpone(Call *call, const Field *field, PyObject *value, char *to) {
  PyObject *patch = Py_BuildValue("nnO", field - call->launcher->fields, to - call->buffer, value);
  const int failed = patch ? PyList_Append(call->patches, patch) : -1;
  Py_XDECREF(patch);
  return failed;
}

int pack_value(Call *call, const Field *field, PyObject *value, char *to) {
  if (call->patches && waits_for_a_call(field, value)) return postpone(call, field, value, to);
  value = resolve(call, value);
  switch (field->kind) {
    case POINTER: return pack_pointer(call, field, value, to);
    case SCALAR: return pack_scalar(call, field, value, to);
    case TENSOR_MAP: return pack_tensor_map(call, field, value, to);
    case BYTES: return pack_bytes(call, field, value, to);
    case ARRAY: return pack_array(call, field, value, to);
    case EXTENT:
    case STRIDE: return pack_derived(call, field, value, to);
    default: return pack_record(call, field, value, to);
  }
}
