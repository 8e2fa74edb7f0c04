#include "kernel.h"

#include "device.h"
#include "step.h"
#include "tensors.h"
#include "torch.h"

PyObject *trace(PyObject *self, PyObject *const *arguments, Py_ssize_t count, PyObject *keywords) {
  PyObject *method = PyObject_GetAttrString(self, "_trace"), *result = NULL;
  PyObject *listed = PyTuple_New(count), *named = PyDict_New();
  if (method && listed && named) {
    for (Py_ssize_t i = 0; i < count; i++) PyTuple_SetItem(listed, i, Py_NewRef(arguments[i]));
    for (Py_ssize_t i = 0; keywords && i < PyTuple_Size(keywords); i++) {
      PyDict_SetItem(named, PyTuple_GetItem(keywords, i), arguments[count + i]);
    }
    if (!PyErr_Occurred()) result = PyObject_Call(method, listed, named);
  }
  Py_XDECREF(method), Py_XDECREF(listed), Py_XDECREF(named);
  return result;
}

static PyObject *launch_now(PyObject *object, PyObject *const *arguments, Py_ssize_t count,
                            PyObject *keywords) {
  Launcher *self = (Launcher *)object;
  if (!self->fields) return PyErr_Format(PyExc_TypeError, "get a Kernel from Pack.select");
  PyObject *options[OPTIONS];
  Seen seen[MAX_SEEN];
  Call call = {.launcher = self, .device = -1, .seen = seen};
  Shape shape;
  _Alignas(16) char buffer[self->bytes + 1];
  if (read_keywords(self->name, keywords, arguments + count, ~0u, options) ||
      take_stream(&call, options[STREAM]) || pack_arguments(&call, arguments, count, buffer) ||
      read_shape(&call, options, &shape) || settle_device(&call) || mark_written(&call)) {
    return finish(&call, -1);
  }
  int code;
  Py_BEGIN_ALLOW_THREADS /* it blocks while the stream's queue is full */
  code = submit(&call, self, &shape, buffer);
  Py_END_ALLOW_THREADS
  return finish(&call, code ? launch_failed(&call, &shape, code) : 0);
}

static PyObject *launch(PyObject *self, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
  const int traced = is_traced();
  return traced < 0 ? NULL : (traced ? trace : launch_now)(self, arguments, count, keywords);
}

static int read_field(PyObject *record, Field *f) {
  return PyArg_ParseTuple(record, "UUUiiiiiiiiiipppipiOOOLLL", &f->name, &f->path, &f->type, &f->kind,
                          &f->offset, &f->size, &f->members, &f->span, &f->code, &f->bits,
                          &f->first_bit, &f->width, &f->align, &f->optional, &f->strided, &f->written,
                          &f->argument, &f->passed, &f->axis, &f->values, &f->format, &f->bounds,
                          &f->least, &f->most, &f->multiple);
}

static int init(PyObject *object, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  Launcher *self = (Launcher *)object;
  PyObject *name, *description;
  if (self->fields) {
    PyErr_SetString(PyExc_TypeError, "a Kernel is initialized once");
    return -1;
  }
  if (!PyArg_ParseTuple(arguments, "U(O!iii)(III)(III)Ipppp", &name, &PyTuple_Type, &description,
                        &self->arguments, &self->required, &self->bytes, &self->block[0],
                        &self->block[1], &self->block[2], &self->cluster[0], &self->cluster[1],
                        &self->cluster[2], &self->shared_bytes, &self->pdl, &self->cooperative,
                        &self->exact_block, &self->exact_cluster)) {
    return -1;
  }
  self->field_count = (int)PyTuple_Size(description);
  Field *fields = PyMem_Calloc((size_t)self->field_count + 1, sizeof(Field));
  if (!fields) return PyErr_NoMemory(), -1;
  for (int i = 0; i < self->field_count; i++) {
    if (!read_field(PyTuple_GetItem(description, i), &fields[i])) return PyMem_Free(fields), -1;
  }
  self->name = Py_NewRef(name), self->description = Py_NewRef(description), self->fields = fields;
  return 0;
}

static void dealloc(PyObject *object) {
  Launcher *self = (Launcher *)object;
  PyTypeObject *type = Py_TYPE(object);
  Py_XDECREF(self->name);
  Py_XDECREF(self->description);
  PyMem_Free(self->fields);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
  Py_DECREF(type);
}

PyMethodDef launcher_launch = {
    "launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL | METH_KEYWORDS,
    "launch($self, /, *arguments, grid, block=None, shared_bytes=None, cluster=None, "
    "cooperative=None, stream=None, pdl=None)\n--\n\n"
    "Checks the arguments against the signature and launches on their device.\n\n"
    "The stream is by default the current one, and the other options are the manifest's. "
    "An empty grid launches nothing."};

static PyMethodDef methods[] = {
    {"launch_untraced", (PyCFunction)(void (*)(void))launch_now, METH_FASTCALL | METH_KEYWORDS,
     "Like launch, for an operator's implementation: torch's tracers are not told."},
    {0}};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew}, {Py_tp_init, init},
                              {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec launcher_spec = {"cubin_loader._launcher.Launcher", sizeof(Launcher), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
