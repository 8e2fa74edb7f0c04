/* Checks numbers against their types and bounds, and packs them. */
#pragma once

#include "call.h"

int pack_scalar(Call *call, const Field *field, PyObject *value, char *to);
