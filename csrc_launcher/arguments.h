/* Walks an argument beside its parameter, and writes it to a buffer that starts as zeros. */
#pragma once

#include "call.h"

int pack_value(Call *call, const Field *field, PyObject *value, char *to);
