/* The Steps type, which is the base of BoundSequence. */
#pragma once

#include "call.h"

extern PyType_Spec steps_spec;
extern PyMethodDef steps_launch;
extern PyObject *launcher_type;
