#include "tensors.h"

#include "device.h"
#include "torch.h"

typedef struct {
  PyObject *type;
  const ExchangeTable *table; /* NULL if it has none */
  bool is_torch;
} TensorType;

static TensorType type_of(PyObject *value) {
  enum { KEPT = 4 };
  static TensorType kept[KEPT];
  static unsigned next;
  static PyObject *attribute;
  PyObject *type = (PyObject *)Py_TYPE(value);
  for (int i = 0; i < KEPT; i++) {
    if (kept[i].type == type) return kept[i];
  }
  if (!attribute) attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  PyObject *capsule = attribute ? PyObject_GetAttr(type, attribute) : NULL;
  const ExchangeTable *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  Py_XDECREF(capsule); /* DLPack has the table outlive it */
  PyErr_Clear();
  while (table && table->major != 1) table = table->older;
  if (!table || !table->describe) return (TensorType){0};
  const TensorType found = {Py_NewRef(type), table, is_torch_type(type)};
  PyObject *replaced = kept[next % KEPT].type;
  kept[next++ % KEPT] = found;
  Py_XDECREF(replaced);
  return found;
}

bool is_tensor(PyObject *value) { return type_of(value).table; }

static int unreadable(Call *call, const Field *field) {
  PyObject *type, *cause, *traceback;
  PyErr_Fetch(&type, &cause, &traceback);
  PyObject *text = PyObject_Str(cause ? cause : Py_None); /* torch adds a C++ backtrace to it */
  PyObject *parts = text ? PyObject_CallMethod(text, "partition", "s", "\n") : NULL;
  if (parts) {
    refuse(call, field, PyExc_TypeError, "got a tensor with no plain memory: %U",
           PyTuple_GetItem(parts, 0));
  }
  Py_XDECREF(text), Py_XDECREF(parts);
  Py_XDECREF(type), Py_XDECREF(cause), Py_XDECREF(traceback);
  return -1;
}

/* For an array with no exchange table, Python gives the address of a DLTensor, and its owner. */
static int describe_array(Call *call, const Field *field, PyObject *value, DLTensor *tensor) {
  if (!call->kept && !(call->kept = PyList_New(0))) return -1;
  PyObject *found = PyObject_CallMethod((PyObject *)call->launcher, "_describe", "OK", value,
                                        (unsigned long long)call->stream);
  if (!found) return unreadable(call, field);
  const int failed = PyList_Append(call->kept, found);
  Py_DECREF(found);
  if (failed) return -1;
  if (found == Py_None) return wrong_type(call, field, value, "a CUDA tensor");
  *tensor = *(DLTensor *)PyLong_AsVoidPtr(PyTuple_GetItem(found, 0));
  if (call->has_stream || tensor->device_type == DL_CPU) return 0;
  PyErr_Format(PyExc_ValueError, "%U: '%U' does not tell its library's current stream; pass stream=",
               call->launcher->name, field->path);
  return -1;
}

/* Any GPU can reach pinned memory, so such a tensor says nothing of the device. */
static int map_host_tensor(Call *call, const Field *field, DLTensor *tensor) {
  PyObject *mapped = PyObject_CallMethod((PyObject *)call->launcher, "_mapped", "K",
                                         (unsigned long long)tensor->data);
  if (!mapped) return -1;
  tensor->data = PyLong_AsVoidPtr(mapped);
  Py_DECREF(mapped);
  if (tensor->data) return 0;
  return refuse(call, field, PyExc_ValueError, "got a tensor on the CPU; move it to the GPU, or pin it");
}

/* The first tensor on a GPU decides the device, and the stream if none is given. */
static int place_tensor(Call *call, const Field *field, const ExchangeTable *table, DLTensor *tensor) {
  tensor->data = (char *)tensor->data + tensor->byte_offset;
  const int kind = tensor->device_type;
  if (kind == DL_CPU || kind == DL_CUDA_HOST) return map_host_tensor(call, field, tensor);
  if (kind != DL_CUDA && kind != DL_CUDA_MANAGED) {
    return refuse(call, field, PyExc_ValueError,
                  "got a tensor that is not on a CUDA device; move it to the GPU");
  }
  if (call->device < 0) {
    call->first_tensor = field;
    if (enter_device(call, tensor->device_id)) return -1;
  } else if (tensor->device_id != call->device) {
    return refuse(call, field, PyExc_ValueError, "is on cuda:%d, and '%U' is on cuda:%d",
                  tensor->device_id, call->first_tensor->path, call->device);
  }
  if (call->has_stream) return 0;
  call->has_stream = true;
  return table->current_stream(DL_CUDA, call->device, &call->stream) ? -1 : 0;
}

int read_tensor(Call *call, const Field *field, PyObject *value, DLTensor *tensor) {
  for (Seen *seen = call->seen; seen < call->seen + call->seen_count; seen++) {
    if (seen->object != value) continue;
    seen->written |= field->written, *tensor = seen->tensor;
    return 0;
  }
  const TensorType type = type_of(value);
  if (!type.table && describe_array(call, field, value, tensor)) return -1;
  if (type.table && type.table->describe(value, tensor)) return unreadable(call, field);
  if (place_tensor(call, field, type.table, tensor)) return -1;
  if (call->seen_count == MAX_SEEN) {
    return type.is_torch && field->written ? bump_versions(&value, 1) : 0;
  }
  call->seen[call->seen_count++] = (Seen){Py_NewRef(value), *tensor, type.is_torch, field->written};
  return 0;
}

int mark_written(Call *call) {
  PyObject *written[MAX_SEEN];
  int count = 0;
  for (Seen *seen = call->seen; seen < call->seen + call->seen_count; seen++) {
    if (seen->versioned && seen->written) written[count++] = seen->object;
  }
  return count ? bump_versions(written, count) : 0;
}

int64_t stride_of(const DLTensor *tensor, int axis) {
  if (tensor->strides) return tensor->strides[axis];
  int64_t stride = 1;
  while (++axis < tensor->ndim) stride *= tensor->shape[axis];
  return stride;
}

int wrong_dtype(Call *call, const Field *field, PyObject *value) {
  PyObject *dtype = PyObject_GetAttrString(value, "dtype");
  if (!dtype) return refuse(call, field, PyExc_TypeError, "got an array of another type");
  refuse(call, field, PyExc_TypeError, "got a tensor of %S", dtype);
  Py_DECREF(dtype);
  return -1;
}

static int address_of_tensor(Call *call, const Field *field, PyObject *value, void **address) {
  DLTensor tensor;
  if (read_tensor(call, field, value, &tensor)) return -1;
  if (field->bits && (tensor.code != field->code || tensor.bits != field->bits || tensor.lanes != 1)) {
    return wrong_dtype(call, field, value);
  }
  int64_t elements = 1;
  bool dense = true;
  for (int axis = tensor.ndim; axis--; elements *= tensor.shape[axis]) {
    dense &= tensor.shape[axis] == 1 || stride_of(&tensor, axis) == elements;
  }
  if (elements && !tensor.data) {
    return refuse(call, field, PyExc_ValueError, "got a tensor that has no storage");
  }
  if (elements && !dense && !field->strided) {
    return refuse(call, field, PyExc_ValueError, "must be contiguous; pass .contiguous()");
  }
  *address = tensor.data;
  return 0;
}

int pack_pointer(Call *call, const Field *field, PyObject *value, char *to) {
  if (value == Py_None && field->optional) return 0; /* the buffer starts as zeros */
  void *address = NULL;
  if (Py_TYPE(value) == vocabulary.address) {
    PyObject *number = PyTuple_GetItem(value, 0);
    address = (void *)PyLong_AsUnsignedLongLong(number);
    if (PyErr_Occurred()) {
      return refuse(call, field, PyExc_ValueError, "got Address(%R), which is no address", number);
    }
  } else if (address_of_tensor(call, field, value, &address)) {
    return -1;
  }
  if ((uintptr_t)address & (uintptr_t)(field->align - 1)) {
    return refuse(call, field, PyExc_ValueError, "must start at a multiple of %d bytes; pass .clone()",
                  field->align);
  }
  memcpy(to, &address, sizeof address);
  return 0;
}

/* Writes one value's part of a key, and returns its length: 0 if it can have none. */
static int write_layout(PyObject *value, int64_t *to, int64_t *end) {
  if (value == Py_None) return *to = -1, 1;
  const TensorType type = type_of(value);
  DLTensor tensor;
  if (!type.table || type.table->describe(value, &tensor) || to + 2 * tensor.ndim + 2 > end ||
      (type.is_torch && is_negated(value))) {
    return PyErr_Clear(), 0;
  }
  const uintptr_t misalignment = ((uintptr_t)tensor.data + tensor.byte_offset) % 16;
  to[0] = (int64_t)tensor.lanes << 48 | (int64_t)tensor.ndim << 24 | (int64_t)misalignment << 16 |
          tensor.code << 8 | tensor.bits;
  to[1] = (int64_t)tensor.device_type << 32 | (uint32_t)tensor.device_id;
  for (int axis = 0; axis < tensor.ndim; axis++) {
    to[2 + 2 * axis] = tensor.shape[axis], to[3 + 2 * axis] = stride_of(&tensor, axis);
  }
  return 2 * tensor.ndim + 2;
}

PyObject *layouts(PyObject *Py_UNUSED(module), PyObject *const *values, Py_ssize_t count) {
  enum { MOST_WORDS = 1024 };
  int64_t key[MOST_WORDS], *at = key;
  const int traced = is_traced();
  if (traced) return traced < 0 ? NULL : Py_NewRef(Py_None);
  for (Py_ssize_t i = 0; i < count; i++) {
    const int words = at < key + MOST_WORDS ? write_layout(values[i], at, key + MOST_WORDS) : 0;
    if (!words) Py_RETURN_NONE;
    at += words;
  }
  return PyBytes_FromStringAndSize((char *)key, (char *)at - (char *)key);
}
