/* The launcher's data, and its errors.
 *
 * Each file calls only those before it: call, device, torch, tensors, maps, scalars, arguments,
 * step, kernel, sequence, module. All that is rare goes back to methods of the Python subclasses.
 * A function that fails returns -1 or NULL, with an exception set. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

/* Kind and Field are those of cubin_loader/runtime/signature.py, which explains them. */
typedef enum { SCALAR, POINTER, TENSOR_MAP, STRUCT, UNION, BYTES, ARRAY, EXTENT, STRIDE } Kind;

typedef struct {
  PyObject *name, *path, *type;
  int kind, offset, size, members, span, code, bits;
  int first_bit, width, align, optional, strided, written, argument, passed, axis;
  PyObject *values, *format, *bounds;
  long long least, most, multiple;
} Field;

enum { MAX_DEVICES = 64 };

typedef struct {
  PyObject_HEAD
  PyObject *name, *description; /* the description owns the fields' objects */
  Field *fields;
  int field_count, bytes;
  int arguments, required; /* those past `required` are optional pointers */
  uint32_t block[3], cluster[3], shared_bytes; /* a block of zeros must be given at each launch */
  int pdl, cooperative, exact_block, exact_cluster;
  void *handles[MAX_DEVICES]; /* the CUkernel, for each device that it is ready on */
} Launcher;

/* A tensor that a call has read. */
typedef struct {
  PyObject *object;
  DLTensor tensor;
  bool versioned, written;
} Seen;

enum { MAX_SEEN = 32 };

/* One call from Python, while its arguments are packed. */
typedef struct {
  Launcher *launcher; /* whose arguments these are */
  int device;         /* -1 until a tensor on a GPU has been seen */
  const Field *first_tensor;
  void *stream;
  bool has_stream, pushed_context;
  PyObject *const *inputs; /* what each Input stands for, if this runs a sequence */
  Py_ssize_t input_count;
  PyObject *patches;       /* while a sequence is bound: the list of what must wait for a call */
  char *buffer;            /* from which a patch's offset counts */
  PyObject *kept;          /* owners of other libraries' descriptions */
  int seen_count;
  Seen *seen;
} Call;

/* The classes of cubin_loader/runtime/arguments.py, and ELEMENTS. */
typedef struct {
  PyTypeObject *input, *address, *view;
  PyObject *elements;
} Vocabulary;

extern Vocabulary vocabulary;

static inline bool is_input(PyObject *value) { return Py_TYPE(value) == vocabulary.input; }

static inline PyObject *resolve(const Call *call, PyObject *value) {
  if (!call->inputs || !is_input(value)) return value;
  const size_t index = (size_t)PyLong_AsSsize_t(PyTuple_GetItem(value, 0));
  return index < (size_t)call->input_count ? call->inputs[index] : value;
}

int refuse(Call *call, const Field *field, PyObject *exception, const char *format, ...);
int wrong_type(Call *call, const Field *field, PyObject *value, const char *wanted);
int driver_failed(Call *call, const char *function, int code);
