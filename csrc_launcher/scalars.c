#include "scalars.h"

#include <math.h>

#include "tensors.h"

static PyObject *integer_of(Call *call, const Field *field, PyObject *value) {
  if (PyLong_CheckExact(value)) return Py_NewRef(value);
  if (field->values != Py_None && PyUnicode_Check(value)) {
    PyObject *number = PyDict_GetItem(field->values, value);
    if (!number) refuse(call, field, PyExc_ValueError, "has no %R, only %R", value, field->values);
    return Py_XNewRef(number);
  }
  /* A tensor can pose as a number, but reading it would stall the GPU. */
  PyObject *number = !PyBool_Check(value) && is_tensor(value) ? NULL : PyNumber_Index(value);
  if (!number) wrong_type(call, field, value, "an integer");
  return number;
}

static bool within_bounds(const Field *field, uint64_t bits, bool huge) {
  if (huge) return field->most == INT64_MAX && bits % (uint64_t)field->multiple == 0;
  const int64_t value = (int64_t)bits;
  return value >= field->least && value <= field->most && value % field->multiple == 0;
}

static int pack_integer(Call *call, const Field *field, PyObject *value, uint64_t *bits) {
  PyObject *number = integer_of(call, field, value);
  if (!number) return -1;
  const int width = field->code == DL_BOOL ? 1 : field->width - (field->code == DL_INT);
  const uint64_t most = width ? UINT64_MAX >> (64 - width) : 0;
  const int64_t least = field->code == DL_INT ? -(int64_t)most - 1 : 0;
  int overflow;
  const int64_t small = PyLong_AsLongLongAndOverflow(number, &overflow);
  bool fits = !overflow && small >= least && (small < 0 || (uint64_t)small <= most);
  *bits = (uint64_t)small;
  if (overflow > 0 && width == 64) {
    *bits = PyLong_AsUnsignedLongLong(number);
    fits = !PyErr_Occurred();
  }
  if (!fits) {
    refuse(call, field, PyExc_OverflowError, "takes %lld to %llu, not %S", (long long)least,
           (unsigned long long)most, number);
  } else if (field->bounds != Py_None && !(fits = within_bounds(field, *bits, overflow))) {
    refuse(call, field, PyExc_ValueError,
           "must be %U for this kernel, and is %S; select one with %U=%S", field->bounds, number,
           field->name, number);
  }
  Py_DECREF(number);
  return fits ? 0 : -1;
}

/* Rounds to the nearest value of a 16-bit format, ties to even. */
static uint16_t narrow(double value, int mantissa_bits, bool *infinite) {
  const int infinity = 0x7fff >> mantissa_bits << mantissa_bits, bias = 0x3fff >> mantissa_bits;
  if (isnan(value)) return 0x7fff;
  int magnitude = infinity;
  if (isfinite(value)) {
    const int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
    const int mantissa = (int)nearbyint(ldexp(fabs(value), mantissa_bits - exponent));
    magnitude = ((exponent + bias - 1) << mantissa_bits) + mantissa;
  }
  *infinite = magnitude >= infinity;
  return (uint16_t)((signbit(value) ? 0x8000 : 0) | (*infinite ? infinity : magnitude));
}

static int pack_float(Call *call, const Field *field, PyObject *value, uint64_t *bits) {
  const bool plain = PyFloat_CheckExact(value);
  if (!plain && is_tensor(value)) return wrong_type(call, field, value, "a number");
  const double number = PyFloat_AsDouble(value);
  if (number == -1 && PyErr_Occurred()) return wrong_type(call, field, value, "a number");
  bool infinite = false;
  if (field->bits == 64) {
    memcpy(bits, &number, 8);
  } else if (field->bits == 32) {
    const float single = (float)number;
    infinite = isinf(single);
    memcpy(bits, &single, 4);
  } else {
    *bits = narrow(number, field->code == DL_BFLOAT ? 7 : 10, &infinite);
  }
  if (infinite && isfinite(number)) {
    return refuse(call, field, PyExc_OverflowError, "cannot hold %S", value);
  }
  return 0;
}

int pack_scalar(Call *call, const Field *field, PyObject *value, char *to) {
  uint64_t bits = 0;
  const bool real = field->code == DL_FLOAT || field->code == DL_BFLOAT;
  if ((real ? pack_float : pack_integer)(call, field, value, &bits)) return -1;
  if (field->width == field->bits && !field->first_bit) {
    memcpy(to, &bits, (size_t)field->bits / 8); /* CUDA hosts are little-endian */
    return 0;
  }
  for (int i = 0, at = field->first_bit; i < field->width; i++, at++) {
    to[at / 8] |= (char)((bits >> i & 1) << at % 8);
  }
  return 0;
}
