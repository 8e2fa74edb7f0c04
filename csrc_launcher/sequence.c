#include "sequence.h"

#include "arguments.h"
#include "device.h"
#include "kernel.h"
#include "step.h"
#include "tensors.h"
#include "torch.h"

PyObject *launcher_type;

/* An argument, or a part of one, that is packed at each call. */
typedef struct {
  const Field *field;
  Py_ssize_t offset;
  PyObject *value;
} Patch;

typedef struct {
  Launcher *launcher;
  PyObject *options[OPTIONS];
  int shape_varies;
  Shape shape;
  Py_ssize_t offset, end_of_patches;
} Step;

enum { MAX_STEPS = 256, MOST_ON_THE_STACK = 8192 };

typedef struct {
  PyObject_HEAD
  PyObject *name, *description, *postponed; /* the last two own all that steps and patches name */
  Py_ssize_t inputs, step_count, bytes;
  Step *steps;
  Patch *patches;
  char *constants; /* every step's parameters, with zeros where the patches go */
} Steps;

/* All are packed before the first is launched, so that a bad input launches nothing. */
static int pack_steps(Steps *self, Call *call, bool pdl, char *buffer, Shape *shapes) {
  memcpy(buffer, self->constants, (size_t)self->bytes);
  const Patch *patch = self->patches;
  for (Py_ssize_t i = 0; i < self->step_count; i++) {
    const Step *step = &self->steps[i];
    call->launcher = step->launcher;
    for (; patch < self->patches + step->end_of_patches; patch++) {
      if (pack_value(call, patch->field, patch->value, buffer + patch->offset)) return -1;
    }
    shapes[i] = step->shape;
    if (step->shape_varies && read_shape(call, step->options, &shapes[i])) return -1;
    shapes[i].pdl &= pdl;
  }
  if (settle_device(call)) return -1;
  for (Py_ssize_t i = 0; i < self->step_count; i++) {
    if (load(self->steps[i].launcher, call->device)) return -1;
  }
  return mark_written(call);
}

static int submit_steps(Steps *self, Call *call, char *buffer, const Shape *shapes) {
  int code = 0;
  Py_ssize_t i = 0;
  Py_BEGIN_ALLOW_THREADS
  for (; i < self->step_count && !code; i++) {
    code = submit(call, self->steps[i].launcher, &shapes[i], buffer + self->steps[i].offset);
  }
  Py_END_ALLOW_THREADS
  if (!code) return 0;
  call->launcher = self->steps[i - 1].launcher;
  return launch_failed(call, &shapes[i - 1], code);
}

static PyObject *launch_now(PyObject *object, PyObject *const *inputs, Py_ssize_t count,
                            PyObject *keywords) {
  Steps *self = (Steps *)object;
  if (!self->patches) return PyErr_Format(PyExc_TypeError, "this sequence was never bound");
  PyObject *options[OPTIONS];
  if (read_keywords(self->name, keywords, inputs + count, 1 << STREAM | 1 << PDL, options)) return NULL;
  if (count != self->inputs) {
    return PyErr_Format(PyExc_TypeError, "%U takes %zd inputs, and got %zd", self->name, self->inputs,
                        count);
  }
  const int pdl = options[PDL] == Py_None ? 1 : PyObject_IsTrue(options[PDL]);
  if (pdl < 0) return NULL;
  _Alignas(16) char stack[MOST_ON_THE_STACK];
  char *buffer = self->bytes <= MOST_ON_THE_STACK ? stack : PyMem_Malloc((size_t)self->bytes);
  if (!buffer) return PyErr_NoMemory();
  Seen seen[MAX_SEEN];
  Shape shapes[self->step_count];
  Call call = {.launcher = self->steps[0].launcher, .device = -1, .inputs = inputs,
               .input_count = count, .seen = seen};
  const bool failed = take_stream(&call, options[STREAM]) ||
                      pack_steps(self, &call, pdl, buffer, shapes) ||
                      submit_steps(self, &call, buffer, shapes);
  if (buffer != stack) PyMem_Free(buffer);
  return finish(&call, failed);
}

static PyObject *launch(PyObject *self, PyObject *const *inputs, Py_ssize_t count, PyObject *keywords) {
  const int traced = is_traced();
  return traced < 0 ? NULL : (traced ? trace : launch_now)(self, inputs, count, keywords);
}

/* `record` is (kernel, arguments, option names, option values, whether an option is an Input). */
static int bind_step(Steps *self, PyObject *record, Step *step) {
  PyObject *arguments, *names, *values;
  if (!PyArg_ParseTuple(record, "O!O!O!O!p", launcher_type, &step->launcher, &PyTuple_Type, &arguments,
                        &PyTuple_Type, &names, &PyTuple_Type, &values, &step->shape_varies)) {
    return -1;
  }
  const Py_ssize_t count = PyTuple_Size(arguments), options = PyTuple_Size(values);
  PyObject *given[count + options + 1];
  for (Py_ssize_t i = 0; i < count; i++) given[i] = PyTuple_GetItem(arguments, i);
  for (Py_ssize_t i = 0; i < options; i++) given[count + i] = PyTuple_GetItem(values, i);
  step->offset = self->bytes;
  self->bytes += (step->launcher->bytes + 15) / 16 * 16;
  char *grown = PyMem_Realloc(self->constants, (size_t)self->bytes + 1);
  if (!grown) return PyErr_NoMemory(), -1;
  self->constants = grown;
  Call call = {.launcher = step->launcher, .device = -1, .patches = self->postponed, .buffer = grown};
  const bool failed =
      read_keywords(step->launcher->name, names, given + count, ~(1u << STREAM), step->options) ||
      pack_arguments(&call, given, count, grown + step->offset) ||
      (!step->shape_varies && read_shape(&call, step->options, &step->shape));
  step->end_of_patches = PyList_Size(self->postponed);
  return -failed;
}

static int init(PyObject *object, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  Steps *self = (Steps *)object;
  PyObject *name, *description;
  if (self->name) return PyErr_SetString(PyExc_TypeError, "a sequence is bound once"), -1;
  if (!PyArg_ParseTuple(arguments, "UO!n", &name, &PyTuple_Type, &description, &self->inputs)) return -1;
  self->name = Py_NewRef(name), self->description = Py_NewRef(description);
  self->step_count = PyTuple_Size(description);
  if (self->step_count < 1 || self->step_count > MAX_STEPS) {
    PyErr_Format(PyExc_ValueError, "a sequence has 1 to %d launches, not %zd", MAX_STEPS, self->step_count);
    return -1;
  }
  self->steps = PyMem_Calloc((size_t)self->step_count, sizeof(Step));
  if (!self->steps || !(self->postponed = PyList_New(0))) return PyErr_NoMemory(), -1;
  for (Py_ssize_t i = 0; i < self->step_count; i++) {
    if (bind_step(self, PyTuple_GetItem(description, i), &self->steps[i])) return -1;
  }
  Patch *patches = PyMem_Calloc((size_t)PyList_Size(self->postponed) + 1, sizeof(Patch));
  if (!patches) return PyErr_NoMemory(), -1;
  for (Py_ssize_t i = 0, at = 0, field; i < self->step_count; i++) {
    for (; at < self->steps[i].end_of_patches; at++) {
      PyArg_ParseTuple(PyList_GetItem(self->postponed, at), "nnO", &field, &patches[at].offset,
                       &patches[at].value);
      patches[at].field = self->steps[i].launcher->fields + field;
    }
  }
  self->patches = patches;
  return 0;
}

static void dealloc(PyObject *object) {
  Steps *self = (Steps *)object;
  PyTypeObject *type = Py_TYPE(object);
  Py_XDECREF(self->name), Py_XDECREF(self->description), Py_XDECREF(self->postponed);
  PyMem_Free(self->steps), PyMem_Free(self->patches), PyMem_Free(self->constants);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
  Py_DECREF(type);
}

PyMethodDef steps_launch = {
    "launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL | METH_KEYWORDS,
    "launch($self, /, *inputs, stream=None, pdl=None)\n--\n\n"
    "Checks the inputs, and then makes every launch in order. pdl=False turns it off for all."};

static PyMethodDef methods[] = {
    {"launch_untraced", (PyCFunction)(void (*)(void))launch_now, METH_FASTCALL | METH_KEYWORDS,
     "launch_untraced($self, /, *inputs, stream=None, pdl=None)\n--\n\n"
     "Like launch, for an operator's implementation: torch's tracers are not told."},
    {0}};

static PyType_Slot slots[] = {{Py_tp_new, PyType_GenericNew}, {Py_tp_init, init},
                              {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec steps_spec = {"cubin_loader._launcher.Steps", sizeof(Steps), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
