/* Where a call runs: its device, its context and its stream. */
#pragma once

#include "call.h"

extern Driver driver;

bool has_pdl(int device);
int load(Launcher *launcher, int device);
int take_stream(Call *call, PyObject *given);
int enter_device(Call *call, int device);
int settle_device(Call *call); /* for a call in which no tensor has decided it */
void leave_device(Call *call);
