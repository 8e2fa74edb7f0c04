/* One launch: its options, its parameters and its call of the driver. */
#pragma once

#include "call.h"

/* The keywords of a launch, as objects. None leaves one to the manifest. */
typedef enum { GRID, STREAM, PDL, BLOCK, SHARED_BYTES, CLUSTER, COOPERATIVE, OPTIONS } Option;

typedef struct {
  uint32_t grid[3], block[3], cluster[3], shared_bytes;
  bool pdl, cooperative;
} Shape;

int intern_options(void);
/* Only the options whose bits are in `allowed` may be given. */
int read_keywords(PyObject *name, PyObject *keywords, PyObject *const *values, unsigned allowed,
                  PyObject *options[OPTIONS]);
int read_shape(Call *call, PyObject *const options[OPTIONS], Shape *shape);
int pack_arguments(Call *call, PyObject *const *arguments, Py_ssize_t count, char *buffer);
/* Needs no GIL. Returns the driver's status. */
int submit(const Call *call, const Launcher *launcher, const Shape *shape, char *buffer);
int launch_failed(Call *call, const Shape *shape, int code);
/* Frees what the call holds, and gives the result for Python. */
PyObject *finish(Call *call, int failed);
