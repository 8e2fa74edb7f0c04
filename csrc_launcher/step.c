#include "step.h"

#include "arguments.h"
#include "device.h"

static const char *const OPTION_NAMES[OPTIONS] = {"grid",         "stream",  "pdl",        "block",
                                                  "shared_bytes", "cluster", "cooperative"};
static PyObject *option_keys[OPTIONS];

int intern_options(void) {
  for (int i = 0; i < OPTIONS; i++) {
    if (!(option_keys[i] = PyUnicode_InternFromString(OPTION_NAMES[i]))) return -1;
  }
  return 0;
}

static Option option_named(PyObject *key) {
  for (Option i = 0; i < OPTIONS; i++) {
    if (key == option_keys[i]) return i;
  }
  Option i = 0;
  while (i < OPTIONS && PyUnicode_Compare(key, option_keys[i])) i++;
  return i;
}

int read_keywords(PyObject *name, PyObject *keywords, PyObject *const *values, unsigned allowed,
                  PyObject *options[OPTIONS]) {
  for (int i = 0; i < OPTIONS; i++) options[i] = Py_None;
  for (Py_ssize_t i = keywords ? PyTuple_Size(keywords) : 0; i--;) {
    PyObject *key = PyTuple_GetItem(keywords, i);
    const Option option = option_named(key);
    if (option == OPTIONS || !(allowed >> option & 1)) {
      PyErr_Format(PyExc_TypeError, "%U: launch takes arguments by position, and has no keyword %R",
                   name, key);
      return -1;
    }
    options[option] = values[i];
  }
  return 0;
}

static bool read_extents(Call *call, PyObject *given, long long least, const long long most[3],
                         uint32_t extents[3]) {
  given = resolve(call, given);
  const bool several = !PyLong_CheckExact(given) && (PyTuple_Check(given) || PyList_Check(given));
  const Py_ssize_t count = several ? PySequence_Size(given) : 1;
  bool valid = count >= 1 && count <= 3 && !is_input(given);
  extents[0] = extents[1] = extents[2] = 1;
  for (int axis = 0; valid && axis < count; axis++) {
    PyObject *item = several ? PySequence_GetItem(given, axis) : Py_NewRef(given);
    const long long extent = item ? PyLong_AsLongLong(resolve(call, item)) : -1;
    Py_XDECREF(item);
    valid = extent >= least && extent <= most[axis];
    extents[axis] = (uint32_t)extent;
  }
  return valid;
}

#define REQUIRE(CONDITION, EXCEPTION, FORMAT, ...)                                              \
  if (!(CONDITION))                                                                             \
  return PyErr_Clear(), PyErr_Format(EXCEPTION, "%U: " FORMAT, self->name, ##__VA_ARGS__), -1

/* A block or a cluster. */
static int read_group(Call *call, Option option, PyObject *given, const uint32_t usual[3], bool exact,
                      uint32_t extents[3]) {
  static const long long MOST[3] = {1024, 1024, 1024};
  const Launcher *self = call->launcher;
  const char *name = OPTION_NAMES[option];
  REQUIRE(read_extents(call, given, 1, MOST, extents) && extents[0] * extents[1] * extents[2] <= 1024,
          PyExc_ValueError, "%s takes one to three integers with a product from 1 to 1024, not %R",
          name, given);
  REQUIRE(!exact || !memcmp(extents, usual, 3 * sizeof *usual), PyExc_ValueError,
          "it is compiled for a %s of (%u, %u, %u) alone, not %R", name, usual[0], usual[1], usual[2],
          given);
  return 0;
}

static int read_switch(Call *call, PyObject *given, int usual) {
  return given == Py_None ? usual : PyObject_IsTrue(resolve(call, given));
}

int read_shape(Call *call, PyObject *const options[OPTIONS], Shape *shape) {
  static const long long MOST_BLOCKS[3] = {INT32_MAX, UINT16_MAX, UINT16_MAX};
  const Launcher *self = call->launcher;
  PyObject *grid = resolve(call, options[GRID]), *block = options[BLOCK], *cluster = options[CLUSTER];
  REQUIRE(grid != Py_None, PyExc_TypeError, "launch needs grid=");
  REQUIRE(read_extents(call, grid, 0, MOST_BLOCKS, shape->grid), PyExc_ValueError,
          "grid takes one to three integers, from 0 to (2147483647, 65535, 65535), not %R", grid);
  REQUIRE(block != Py_None || self->block[0], PyExc_TypeError,
          "launch needs block=, since the kernel declares none");
  memcpy(shape->block, self->block, sizeof shape->block);
  memcpy(shape->cluster, self->cluster, sizeof shape->cluster);
  if ((block != Py_None && read_group(call, BLOCK, block, self->block, self->exact_block, shape->block)) ||
      (cluster != Py_None &&
       read_group(call, CLUSTER, cluster, self->cluster, self->exact_cluster, shape->cluster))) {
    return -1;
  }
  const uint32_t *sides = shape->cluster;
  for (int axis = 0; axis < 3; axis++) {
    REQUIRE(sides[axis] == 1 || shape->grid[axis] % sides[axis] == 0, PyExc_ValueError,
            "grid %R is not a multiple of its cluster, (%u, %u, %u)", grid, sides[0], sides[1], sides[2]);
  }
  PyObject *shared = resolve(call, options[SHARED_BYTES]);
  const long long bytes = shared == Py_None ? self->shared_bytes : PyLong_AsLongLong(shared);
  REQUIRE(bytes >= 0 && bytes <= INT32_MAX, PyExc_ValueError,
          "shared_bytes takes a number of bytes, not %R", shared);
  const int pdl = read_switch(call, options[PDL], self->pdl);
  const int cooperative = pdl < 0 ? -1 : read_switch(call, options[COOPERATIVE], self->cooperative);
  if (cooperative < 0) return -1;
  REQUIRE(!pdl || self->pdl, PyExc_ValueError,
          "pdl=True, but its manifest does not say that it waits for the kernel before it (launch.pdl)");
  REQUIRE(cooperative || !self->cooperative, PyExc_ValueError,
          "cooperative=False, but its manifest says that its blocks wait for each other");
  shape->shared_bytes = (uint32_t)bytes, shape->pdl = pdl, shape->cooperative = cooperative;
  return 0;
}

int pack_arguments(Call *call, PyObject *const *arguments, Py_ssize_t count, char *buffer) {
  Launcher *self = call->launcher;
  if (count < self->required || count > self->arguments) {
    Py_XDECREF(PyObject_CallMethod((PyObject *)self, "_wrong_count", "n", count));
    return -1;
  }
  memset(buffer, 0, (size_t)self->bytes);
  for (const Field *field = self->fields; field < self->fields + self->field_count; field += field->span) {
    PyObject *value = field->argument < count ? arguments[field->argument] : Py_None;
    if (pack_value(call, field, value, buffer + field->offset)) return -1;
  }
  return 0;
}

int submit(const Call *call, const Launcher *launcher, const Shape *shape, char *buffer) {
  if (!shape->grid[0] || !shape->grid[1] || !shape->grid[2]) return 0;
  void *parameters[launcher->field_count + 1], **next = parameters;
  const Field *end = launcher->fields + launcher->field_count;
  for (const Field *field = launcher->fields; field < end; field += field->span) {
    if (field->passed) *next++ = buffer + field->offset;
  }
  LaunchAttribute attributes[3];
  LaunchConfig config = {.shared_bytes = shape->shared_bytes, .stream = call->stream};
  memcpy(config.grid, shape->grid, sizeof config.grid);
  memcpy(config.block, shape->block, sizeof config.block);
  const uint32_t *cluster = shape->cluster;
  if (cluster[0] * cluster[1] * cluster[2] > 1) {
    attributes[config.attribute_count++] =
        (LaunchAttribute){.id = CU_ATTRIBUTE_CLUSTER, .value = {cluster[0], cluster[1], cluster[2]}};
  }
  if (shape->pdl && has_pdl(call->device)) {
    attributes[config.attribute_count++] =
        (LaunchAttribute){.id = CU_ATTRIBUTE_PROGRAMMATIC_LAUNCH, .value = {1}};
  }
  if (shape->cooperative) {
    attributes[config.attribute_count++] =
        (LaunchAttribute){.id = CU_ATTRIBUTE_COOPERATIVE, .value = {1}};
  }
  config.attributes = config.attribute_count ? attributes : NULL;
  return driver.launch(&config, launcher->handles[call->device], parameters, NULL);
}

int launch_failed(Call *call, const Shape *shape, int code) {
  const uint32_t *grid = shape->grid, *block = shape->block, *cluster = shape->cluster;
  Py_XDECREF(PyObject_CallMethod(
      (PyObject *)call->launcher, "_refused", "ii(III)(III)(III)Ii", code, call->device, grid[0], grid[1],
      grid[2], block[0], block[1], block[2], cluster[0], cluster[1], cluster[2], shape->shared_bytes,
      shape->cooperative));
  return -1;
}

PyObject *finish(Call *call, int failed) {
  for (int i = 0; i < call->seen_count; i++) Py_DECREF(call->seen[i].object);
  Py_XDECREF(call->kept);
  leave_device(call);
  return failed ? NULL : Py_NewRef(Py_None);
}
