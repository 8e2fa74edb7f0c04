#include "torch.h"

/* The Hooks of cubin_loader/runtime/torch_hooks.py. */
static struct {
  PyObject *all, *tensor_type, *mode_globals, *mode_flag, *is_jit_tracing, *bump, *is_neg;
} hooks;

static int find_hooks(void) {
  static PyObject *name;
  if (!name && !(name = PyUnicode_InternFromString("torch"))) return -1;
  PyObject *torch = PyDict_GetItem(PyImport_GetModuleDict(), name);
  if (!torch || torch == Py_None) return 0;
  PyObject *module = PyImport_ImportModule("cubin_loader.runtime.torch_hooks");
  PyObject *all = module ? PyObject_GetAttrString(module, "HOOKS") : NULL;
  Py_XDECREF(module);
  if (all && PyArg_ParseTuple(all, "OO!UOOO", &hooks.tensor_type, &PyDict_Type, &hooks.mode_globals,
                              &hooks.mode_flag, &hooks.is_jit_tracing, &hooks.bump, &hooks.is_neg)) {
    hooks.all = all;
  }
  return hooks.all ? 0 : -1;
}

static int truth(PyObject *answer) {
  Py_XDECREF(answer); /* True and False outlive it */
  return answer ? answer == Py_True : -1;
}

int is_traced(void) {
  if (!hooks.all && find_hooks()) return -1;
  if (!hooks.all) return 0;
  if (PyDict_GetItemWithError(hooks.mode_globals, hooks.mode_flag) == Py_True) return 1;
  return truth(PyObject_CallNoArgs(hooks.is_jit_tracing));
}

bool is_torch_type(PyObject *type) {
  return hooks.all && PyType_IsSubtype((PyTypeObject *)type, (PyTypeObject *)hooks.tensor_type);
}

int is_negated(PyObject *tensor) {
  return truth(PyObject_CallFunctionObjArgs(hooks.is_neg, tensor, NULL));
}

int bump_versions(PyObject *const *tensors, int count) {
  PyObject *all = PyTuple_New(count);
  if (!all) return -1;
  for (int i = 0; i < count; i++) PyTuple_SetItem(all, i, Py_NewRef(tensors[i]));
  PyObject *done = PyObject_CallFunctionObjArgs(hooks.bump, all, NULL);
  Py_DECREF(all);
  Py_XDECREF(done);
  return done ? 0 : -1;
}
