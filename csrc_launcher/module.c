/* The module, and the descriptor of the `launch` methods. */
#include "kernel.h"
#include "sequence.h"
#include "step.h"
#include "tensors.h"

static PyObject *steps_type;

/* torch.compile cannot read a C method, and a Python one would add a twentieth to a launch's time.
 * So `launch` is a property. torch.compile reads its getter, which gives the traced method, and
 * the interpreter comes here for the C one. */
static PyObject *get_launch(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type)) {
  if (!instance || instance == Py_None) return Py_NewRef(self);
  if (PyObject_TypeCheck(instance, (PyTypeObject *)launcher_type)) {
    return PyCFunction_New(&launcher_launch, instance);
  }
  if (PyObject_TypeCheck(instance, (PyTypeObject *)steps_type)) {
    return PyCFunction_New(&steps_launch, instance);
  }
  return PyErr_Format(PyExc_TypeError, "only a kernel or a sequence can be launched");
}

static PyType_Slot property_slots[] = {{Py_tp_descr_get, get_launch}, {0}};
static PyType_Spec property_spec = {"cubin_loader._launcher.LaunchProperty", 0, 0,
                                    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, property_slots};

static PyObject *learn(PyObject *Py_UNUSED(module), PyObject *arguments) {
  Vocabulary *v = &vocabulary;
  if (!PyArg_ParseTuple(arguments, "O!O!O!O!", &PyType_Type, &v->input, &PyType_Type, &v->address,
                        &PyType_Type, &v->view, &PyDict_Type, &v->elements)) {
    return NULL;
  }
  Py_INCREF(arguments); /* they are kept for good */
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"learn", learn, METH_VARARGS, NULL},
    {"layouts", (PyCFunction)(void (*)(void))layouts, METH_FASTCALL,
     "layouts(*tensors)\n--\n\n"
     "A key for the tensors' types, shapes, strides, devices and 16-byte alignment, to keep a plan by.\n\n"
     "A tensor may be None. The key is None while torch traces, and if a tensor has no plain memory."},
    {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cubin_loader._launcher",
                                 .m_size = -1, .m_methods = functions};

static PyObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base) {
  PyObject *type = PyType_FromSpecWithBases(spec, (PyObject *)base);
  return type && !PyModule_AddType(module, (PyTypeObject *)type) ? type : NULL;
}

PyMODINIT_FUNC PyInit__launcher(void) {
  PyObject *module = intern_options() ? NULL : PyModule_Create(&definition);
  if (module && !((launcher_type = add_type(module, &launcher_spec, NULL)) &&
                  (steps_type = add_type(module, &steps_spec, NULL)) &&
                  add_type(module, &property_spec, &PyProperty_Type))) {
    Py_CLEAR(module);
  }
  return module;
}
