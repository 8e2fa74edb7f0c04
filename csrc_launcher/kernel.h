/* The Launcher type, which is the base of Kernel. */
#pragma once

#include "call.h"

extern PyType_Spec launcher_spec;
extern PyMethodDef launcher_launch;

/* Hands a call to the `_trace` method of `self`. */
PyObject *trace(PyObject *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords);
