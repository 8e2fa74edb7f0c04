/* What a launch owes to torch, if the process uses it. */
#pragma once

#include "call.h"

int is_traced(void); /* 1 if torch is recording calls, and so must be told of a launch */
bool is_torch_type(PyObject *type);
int is_negated(PyObject *tensor);
int bump_versions(PyObject *const *tensors, int count);
