/* Packs TMA tensor maps. */
#pragma once

#include "call.h"

int pack_tensor_map(Call *call, const Field *field, PyObject *value, char *to);
/* The extent or the stride that a derived parameter takes from a tensor or a map of one. */
int measure(Call *call, const Field *field, PyObject *value, int64_t *found);
