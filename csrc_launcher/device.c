#include "device.h"

Driver driver;

static struct {
  void *primary_context;
  int has_pdl;
} devices[MAX_DEVICES];

bool has_pdl(int device) { return devices[device].has_pdl; }

int load(Launcher *launcher, int device) {
  if (launcher->handles[device]) return 0;
  unsigned long long handle, context;
  const char *addresses;
  Py_ssize_t size;
  PyObject *found = PyObject_CallMethod((PyObject *)launcher, "_prepare", "i", device);
  const bool read = found && PyArg_ParseTuple(found, "KKpy#", &handle, &context,
                                              &devices[device].has_pdl, &addresses, &size);
  if (read && size == sizeof driver) {
    memcpy(&driver, addresses, sizeof driver);
    devices[device].primary_context = (void *)context;
    launcher->handles[device] = (void *)handle;
  } else if (read) {
    PyErr_SetString(PyExc_SystemError, "the table of driver functions has the wrong size");
  }
  Py_XDECREF(found);
  return PyErr_Occurred() ? -1 : 0;
}

static int read_stream(Call *call, PyObject *given) {
  PyObject *handle = PyLong_CheckExact(given)
      ? Py_NewRef(given)
      : PyObject_CallMethod((PyObject *)call->launcher, "_stream", "Oi", given, call->device);
  if (handle) call->stream = PyLong_AsVoidPtr(handle), call->has_stream = true;
  Py_XDECREF(handle);
  return PyErr_Occurred() ? -1 : 0;
}

int take_stream(Call *call, PyObject *given) {
  return given == Py_None ? 0 : read_stream(call, given);
}

/* A kernel runs where its stream is, so another GPU's stream would take it away from its tensors. */
static int check_stream(Call *call) {
  void *context = NULL;
  int code = driver.get_stream_context(call->stream, &context), device = call->device;
  if (code) return driver_failed(call, "cuStreamGetCtx", code);
  if (context && context != devices[device].primary_context && !driver.push_context(context)) {
    driver.get_device(&device);
    driver.pop_context(&context);
  }
  if (device == call->device) return 0;
  PyErr_Format(PyExc_ValueError, "%U: the stream is on cuda:%d, and the launch is on cuda:%d",
               call->launcher->name, device, call->device);
  return -1;
}

/* The default stream is that of the current context. So any context of the device stays current,
 * a green one too, and the primary one is pushed only if there is none, as in a new thread. */
int enter_device(Call *call, int device) {
  if (device < 0 || device >= MAX_DEVICES) {
    PyErr_Format(PyExc_ValueError, "cuda:%d is past the limit of %d devices", device, MAX_DEVICES);
    return -1;
  }
  if (load(call->launcher, device)) return -1;
  call->device = device;
  void *current, *primary = devices[device].primary_context;
  int code = driver.get_context(&current), current_device = -1;
  if (code) return driver_failed(call, "cuCtxGetCurrent", code);
  if (current != primary && (!current || driver.get_device(&current_device) ||
                             current_device != device)) {
    if ((code = driver.push_context(primary))) return driver_failed(call, "cuCtxPushCurrent", code);
    call->pushed_context = true;
  }
  return (uintptr_t)call->stream > CU_STREAM_PER_THREAD ? check_stream(call) : 0;
}

int settle_device(Call *call) {
  if (call->device < 0) {
    PyObject *device = PyObject_CallMethod((PyObject *)call->launcher, "_default_device", NULL);
    const long index = device ? PyLong_AsLong(device) : -1;
    Py_XDECREF(device);
    if (PyErr_Occurred() || enter_device(call, (int)index)) return -1;
  }
  return call->has_stream ? 0 : read_stream(call, Py_None);
}

/* A pending error is set aside, since a driver call can run Python through a profiler's hook. */
void leave_device(Call *call) {
  if (!call->pushed_context) return;
  PyObject *type, *error, *traceback;
  void *popped;
  PyErr_Fetch(&type, &error, &traceback);
  driver.pop_context(&popped);
  PyErr_Restore(type, error, traceback);
}
