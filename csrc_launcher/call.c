#include "call.h"

Vocabulary vocabulary;

int refuse(Call *call, const Field *field, PyObject *exception, const char *format, ...) {
  va_list values;
  va_start(values, format);
  PyErr_Clear();
  PyObject *cause = PyUnicode_FromFormatV(format, values);
  va_end(values);
  if (cause) {
    PyErr_Format(exception, "%U: parameter '%U' (%U) %U", call->launcher->name, field->path,
                 field->type, cause);
    Py_DECREF(cause);
  }
  return -1;
}

int wrong_type(Call *call, const Field *field, PyObject *value, const char *wanted) {
  PyErr_Clear();
  PyObject *actual = PyType_GetName(Py_TYPE(value));
  if (actual) refuse(call, field, PyExc_TypeError, "takes %s, not %U", wanted, actual);
  Py_XDECREF(actual);
  return -1;
}

int driver_failed(Call *call, const char *function, int code) {
  Py_XDECREF(PyObject_CallMethod((PyObject *)call->launcher, "_fail", "si", function, code));
  return -1;
}
