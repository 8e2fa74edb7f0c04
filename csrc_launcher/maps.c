#include "maps.h"

#include "device.h"
#include "tensors.h"

#define REQUIRE(CONDITION, ...) \
  if (!(CONDITION)) return refuse(call, field, PyExc_ValueError, __VA_ARGS__)

/* A tensor, or a View of one. */
typedef struct {
  DLTensor tensor;
  int64_t shape[CU_MAP_MAX_RANK], strides[CU_MAP_MAX_RANK];
} Mapped;

static bool is_map(PyObject *value) { return PyTuple_Check(value) && PyTuple_Size(value) == 3; }

static long long item_of(Call *call, PyObject *tuple, int index) {
  return PyLong_AsLongLong(resolve(call, PyTuple_GetItem(tuple, index)));
}

/* From its first byte to the end of its last element. A double cannot overflow. */
static double reach(const DLTensor *tensor) {
  double last = 0;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    if (!tensor->shape[axis]) return 0;
    last += (double)(tensor->shape[axis] - 1) * (double)stride_of(tensor, axis);
  }
  return (last + 1) * tensor->bits * tensor->lanes / 8;
}

static int read_mapped(Call *call, const Field *field, PyObject *source, Mapped *mapped) {
  DLTensor *tensor = &mapped->tensor;
  if (Py_TYPE(source) != vocabulary.view) return read_tensor(call, field, source, tensor);
  if (read_tensor(call, field, resolve(call, PyTuple_GetItem(source, 0)), tensor)) return -1;
  PyObject *element = PyDict_GetItem(vocabulary.elements, PyTuple_GetItem(source, 1));
  PyObject *shape = PyTuple_GetItem(source, 2), *strides = PyTuple_GetItem(source, 3);
  REQUIRE(element, "has a View of %R, which is not a type such as 'bf16'", PyTuple_GetItem(source, 1));
  REQUIRE(PyTuple_Check(shape) && PyTuple_Check(strides) && PyTuple_Size(shape) <= CU_MAP_MAX_RANK &&
              PyTuple_Size(shape) == PyTuple_Size(strides),
          "needs a View whose shape and strides are tuples of one length, at most 5");
  const double room = reach(tensor);
  const long long offset = item_of(call, source, 4);
  REQUIRE(offset >= 0, "needs a View of integers that are not negative");
  tensor->code = (uint8_t)item_of(call, element, 0), tensor->bits = (uint8_t)item_of(call, element, 1);
  tensor->lanes = 1, tensor->ndim = (int)PyTuple_Size(shape);
  tensor->shape = mapped->shape, tensor->strides = mapped->strides;
  for (int axis = 0; axis < tensor->ndim; axis++) {
    mapped->shape[axis] = item_of(call, shape, axis);
    mapped->strides[axis] = mapped->shape[axis] < 0 ? -1 : item_of(call, strides, axis);
    REQUIRE(mapped->strides[axis] >= 0, "needs a View of integers that are not negative");
  }
  REQUIRE((double)offset + reach(tensor) <= room, "has a View that reaches past its tensor's %lld bytes",
          (long long)room);
  tensor->data = (char *)tensor->data + offset;
  return 0;
}

int measure(Call *call, const Field *field, PyObject *value, int64_t *found) {
  Mapped mapped;
  PyObject *source = is_map(value) ? resolve(call, PyTuple_GetItem(value, 0)) : value;
  if (read_mapped(call, field, source, &mapped)) return -1;
  REQUIRE(field->axis < mapped.tensor.ndim, "needs a tensor with an axis %d", field->axis);
  *found = field->kind == EXTENT ? mapped.tensor.shape[field->axis]
                                 : stride_of(&mapped.tensor, field->axis);
  return 0;
}

static int map_type(const DLTensor *tensor) {
  const bool real = tensor->code == DL_FLOAT, negative = tensor->code == DL_INT;
  switch (tensor->bits * tensor->lanes) {
    case 8: return CU_MAP_U8;
    case 16: return real ? CU_MAP_F16 : tensor->code == DL_BFLOAT ? CU_MAP_BF16 : CU_MAP_U16;
    case 32: return real ? CU_MAP_F32 : negative ? CU_MAP_I32 : CU_MAP_U32;
    case 64: return real ? CU_MAP_F64 : negative ? CU_MAP_I64 : CU_MAP_U64;
    default: return -1;
  }
}

static int encode(Call *call, const Field *field, const DLTensor *tensor, PyObject *sides,
                  long long swizzle, bool nan_fill, char *to) {
  const int rank = tensor->ndim, size = tensor->bits * tensor->lanes / 8;
  REQUIRE(rank >= 1 && rank <= CU_MAP_MAX_RANK, "needs 1 to 5 dimensions, not %d", rank);
  REQUIRE(PyTuple_Check(sides) && PyTuple_Size(sides) == rank,
          "needs a box that is a tuple of %d sides, not %R", rank, sides);
  REQUIRE((uintptr_t)tensor->data % 16 == 0, "must start at a multiple of 16 bytes; pass .clone()");

  uint64_t extents[CU_MAP_MAX_RANK], strides[CU_MAP_MAX_RANK];
  uint32_t box[CU_MAP_MAX_RANK], steps[CU_MAP_MAX_RANK];
  for (int i = 0; i < rank; i++) { /* the driver counts axes from the innermost */
    const int axis = rank - 1 - i;
    const long long side = item_of(call, sides, axis), extent = tensor->shape[axis];
    const long long stride = extent == 1 ? (i ? 16 : size) : stride_of(tensor, axis) * size;
    REQUIRE(side >= 1 && side <= CU_MAP_MAX_BOX, "needs box sides from 1 to 256, not %R", sides);
    REQUIRE(extent >= 1 && extent <= 1ll << 32, "needs extents from 1 to 2^32; axis %d has %lld",
            axis, extent);
    REQUIRE(i > 0 || stride == size, "needs its last axis to be contiguous");
    REQUIRE(i == 0 || (stride >= 0 && stride % 16 == 0 && stride < 1ll << 40),
            "needs strides that are multiples of 16 bytes; axis %d has %lld", axis, stride);
    extents[i] = (uint64_t)extent, strides[i] = (uint64_t)stride;
    box[i] = (uint32_t)side, steps[i] = 1;
  }
  const int row = (int)box[0] * size;
  REQUIRE(row % 16 == 0, "needs box rows that are multiples of 16 bytes, not %d", row);
  REQUIRE(!swizzle || row <= swizzle, "has box rows of %d bytes, more than its swizzle", row);
  if (call->device < 0) call->first_tensor = field; /* pinned memory, which still needs a context */
  if (settle_device(call)) return -1;
  _Alignas(CU_MAP_BYTES) char map[CU_MAP_BYTES]; /* `to` has no alignment on the host */
  const int code = driver.encode_map(map, map_type(tensor), (uint32_t)rank, tensor->data, extents,
                                     strides + 1, box, steps, 0,
                                     swizzle == 128 ? 3 : (int)swizzle / 32, CU_MAP_L2_256B, nan_fill);
  memcpy(to, map, sizeof map);
  return code ? driver_failed(call, "cuTensorMapEncodeTiled", code) : 0;
}

/* For a kernel that was compiled for one format: (code, bits, box, swizzle, NaN fill). */
static int pack_fixed_map(Call *call, const Field *field, PyObject *value, char *to) {
  PyObject *format = field->format, *box = PyTuple_GetItem(format, 2), *source = value;
  const long long swizzle = item_of(call, format, 3);
  if (is_map(value)) {
    source = resolve(call, PyTuple_GetItem(value, 0));
    REQUIRE(PyObject_RichCompareBool(PyTuple_GetItem(value, 1), box, Py_EQ) == 1 &&
                item_of(call, value, 2) == swizzle,
            "is compiled for the box %R and a swizzle of %lld; pass the tensor alone", box, swizzle);
  }
  Mapped mapped;
  if (read_mapped(call, field, source, &mapped)) return -1;
  const DLTensor *tensor = &mapped.tensor;
  if (tensor->code != item_of(call, format, 0) || tensor->bits != item_of(call, format, 1)) {
    return wrong_dtype(call, field, source);
  }
  REQUIRE(tensor->ndim == PyTuple_Size(box), "needs %zd dimensions, not %d", PyTuple_Size(box),
          tensor->ndim);
  return encode(call, field, tensor, box, swizzle, item_of(call, format, 4), to);
}

/* A map holds an address, so it is encoded at every launch and can never be stale. */
int pack_tensor_map(Call *call, const Field *field, PyObject *value, char *to) {
  if (field->format != Py_None) return pack_fixed_map(call, field, value, to);
  if (!is_map(value)) return wrong_type(call, field, value, "a cubin_loader.TensorMap");
  PyObject *source = resolve(call, PyTuple_GetItem(value, 0));
  const long long swizzle = item_of(call, value, 2);
  REQUIRE(swizzle == 0 || swizzle == 32 || swizzle == 64 || swizzle == 128,
          "needs a swizzle of 0, 32, 64 or 128 bytes");
  Mapped mapped;
  if (read_mapped(call, field, source, &mapped)) return -1;
  if (map_type(&mapped.tensor) < 0) return wrong_dtype(call, field, source);
  return encode(call, field, &mapped.tensor, resolve(call, PyTuple_GetItem(value, 1)), swizzle, false, to);
}
