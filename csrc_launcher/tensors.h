/* Reads tensors through DLPack's exchange table, and packs them as pointers. */
#pragma once

#include "call.h"

bool is_tensor(PyObject *value);
int64_t stride_of(const DLTensor *tensor, int axis);
int read_tensor(Call *call, const Field *field, PyObject *value, DLTensor *tensor);
int wrong_dtype(Call *call, const Field *field, PyObject *value);
int pack_pointer(Call *call, const Field *field, PyObject *value, char *to);
int mark_written(Call *call);
PyObject *layouts(PyObject *module, PyObject *const *values, Py_ssize_t count);
