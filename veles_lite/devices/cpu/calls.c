// Runs a program's launches from numpy arrays to numpy arrays. It is part of pool.c, and runs with the GIL.
//
// Each struct of Objects is a NamedTuple of calls.py, which explains its fields. As in CPython, a function that has
// raised returns no object, or a negative number.

#include "python.h"

typedef struct { Object ndarray, byte, yes, none, ellipsis, attribute_error, count_references, trace, changes; } Known;
typedef struct { Object own, cells, is_copied, spares, size; } Port;
typedef struct {
  Object arguments, results, launches, is_brief, is_self_contained, needs_python, has_state, pool, acquire, release;
} Plan;

#define NAMES(X)                                                                         \
  X(plan) X(seen_changes) X(mark_state) X(run_shared) X(_held) X(_in_flight) X(synchronize) \
  X(_started) X(_asleep) X(_shortcuts) X(_call) X(_values) X(_to_numpy)
#define FIELD(name) Object name;
static struct { NAMES(FIELD) } names;
static Known known;

#define ALIGNMENT 128
#define SPARES 2

static Object call_method(Object object, Object name, const Object* arguments, int64 count, Object keywords) {
  const Object method = PyObject_GetAttr(object, name);
  const Object result = method ? PyObject_Vectorcall(method, arguments, count, keywords) : 0;
  Py_DecRef(method);
  return result;
}

static int has_true_attribute(Object object, Object name) {
  const Object value = PyObject_GetAttr(object, name);
  const int truth = value ? PyObject_IsTrue(value) : -1;
  Py_DecRef(value);
  return truth;
}

static int has_layout_of(Object value, Object example) {
  const Array *given = array_of(value), *wanted = array_of(example);
  if (type_of(value) != known.ndarray || given->ndim != wanted->ndim) return 0;
  for (int axis = 0; axis < wanted->ndim; axis++)
    if (given->shape[axis] != wanted->shape[axis]) return 0;
  return given->dtype == wanted->dtype || PyObject_RichCompareBool(given->dtype, wanted->dtype, EQUAL) > 0;
}

// Every view of an array refers to its memory. So memory to which only the list of spares refers can serve again.
static Object spare_memory(const Port* port) {
  for (int place = 0; place < SPARES; place++) {
    const Object spare = PyList_GetItem(port->spares, place);
    const Object count = PyObject_Vectorcall(known.count_references, &spare, 1, 0);
    if (!count) return 0;
    const int is_free = spare != known.none && PyLong_AsSsize_t(count) == 1;
    Py_DecRef(count);
    if (is_free) return owned(spare);
  }
  const int64 size = PyLong_AsSsize_t(port->size) + ALIGNMENT;
  const Object memory = PyArray_NewFromDescr(known.ndarray, owned(known.byte), 1, &size, 0, 0, 0, 0);
  if (!memory) return 0;
  for (int place = SPARES - 1; place; place--)
    PyList_SetItem(port->spares, place, owned(PyList_GetItem(port->spares, place - 1)));
  PyList_SetItem(port->spares, 0, owned(memory));
  return memory;
}

static Object new_array(const Port* port) {
  const Array* own = array_of(port->own);
  if (port->spares == known.none)
    return PyArray_NewFromDescr(known.ndarray, owned(own->dtype), own->ndim, own->shape, 0, 0, 0, 0);
  const Object memory = spare_memory(port);
  if (!memory) return 0;
  char* data = array_of(memory)->data + (-(int64)array_of(memory)->data & (ALIGNMENT - 1));
  const Object dtype = owned(own->dtype);
  const Object array = PyArray_NewFromDescr(known.ndarray, dtype, own->ndim, own->shape, 0, data, WRITEABLE, 0);
  if (array) PyArray_SetBaseObject(array, memory);
  else Py_DecRef(memory);
  return array;
}

// Makes the results' arrays, and replaces each value that kernels can't read as it is.
static int prepare(const Plan* plan, Object values, Object results) {
  for (int place = 0; place < length_of(values); place++) {
    const Port* port = record_at(plan->arguments, place);
    const Object value = items_of(values)[place];
    if (has_layout_of(value, port->own) && !(~array_of(value)->flags & (CONTIGUOUS | ALIGNED))) continue;
    const Object plain = items_of(values)[place] = new_array(port);
    const int status = plain ? PyObject_SetItem(plain, known.ellipsis, value) : -1;
    Py_DecRef(value);
    if (status < 0) return -1;
  }
  for (int place = 0; place < length_of(results); place++)
    if (!(items_of(results)[place] = new_array(record_at(plan->results, place)))) return -1;
  return 0;
}

static void point(Object ports, Object arrays) {
  for (int place = 0; place < length_of(ports); place++) {
    const Port* port = record_at(ports, place);
    const Array *cells = array_of(port->cells), *array = array_of(items_of(arrays)[place]);
    for (int cell = 0; cell < cells->shape[0]; cell++) *((char***)cells->data)[cell] = array->data;
  }
}

static void copy(Object ports, Object arrays, int goes_in) {
  for (int place = 0; place < length_of(ports); place++) {
    const Port* port = record_at(ports, place);
    char *own = array_of(port->own)->data, *callers = array_of(items_of(arrays)[place])->data;
    if (port->is_copied == known.yes)
      __builtin_memmove(goes_in ? own : callers, goes_in ? callers : own, PyLong_AsSsize_t(port->size));
  }
}

static const Launch* launches_of(const Plan* plan) { return (const Launch*)array_of(plan->launches)->data; }
static int launch_count(const Plan* plan) { return array_of(plan->launches)->shape[0] / sizeof(Launch); }

static int are_workers_awake(Object pool, int threads) {
  const Object started = PyObject_GetAttr(pool, names._started);
  const int are_enough = started && PyLong_AsSsize_t(started) >= threads;
  Py_DecRef(started);
  return are_enough && !has_true_attribute(pool, names._asleep);
}

// Runs the launches, unless Python has to wake workers for them, or to look for signals meanwhile.
static int run_without_python(const Plan* plan) {
  const Launch* launches = launches_of(plan);
  const int count = launch_count(plan);
  if (plan->is_brief == known.yes) run_untimed(launches, count);
  else if (plan->needs_python == known.yes) return 0;
  else if (suit_one_thread(launches, count, 1)) run_alone(launches, count, 1);
  else if (end_soon(launches, count) && are_workers_awake(plan->pool, launches->threads)) {
    push(launches, count, 1);
    void* thread = PyEval_SaveThread();
    while (help(0)) {}
    PyEval_RestoreThread(thread);
  } else return 0;
  return 1;
}

static int run_under_the_lock(Object run, Object plan_object, Object values, Object results) {
  const Plan* plan = fields_of(plan_object);
  const int is_busy = has_true_attribute(plan->pool, names._held) || has_true_attribute(plan->pool, names._in_flight);
  if (is_busy && !succeeded(call_method(plan->pool, names.synchronize, 0, 0, 0))) return -1;
  point(plan->arguments, values);
  point(plan->results, results);
  copy(plan->arguments, values, 1);
  if (run_without_python(plan)) {
    if (plan->has_state == known.yes && !succeeded(call_method(run, names.mark_state, 0, 0, 0))) return -1;
  } else if (!succeeded(call_method(run, names.run_shared, (Object[]){plan_object, values, results}, 3, 0))) return -1;
  copy(plan->results, results, 0);
  return 0;
}

static int run_into(Object run, Object plan_object, Object values, Object results) {
  const Plan* plan = fields_of(plan_object);
  if (prepare(plan, values, results) < 0) return -1;
  if (plan->is_self_contained == known.yes) {
    point(plan->arguments, values);
    point(plan->results, results);
    run_untimed(launches_of(plan), launch_count(plan));
    return 0;
  }
  if (!succeeded(PyObject_Vectorcall(plan->acquire, 0, 0, 0))) return -1;
  const int status = run_under_the_lock(run, plan_object, values, results);
  Object type, error, traceback;
  PyErr_Fetch(&type, &error, &traceback);
  Py_DecRef(PyObject_Vectorcall(plan->release, 0, 0, 0));
  PyErr_Restore(type, error, traceback);
  return status;
}

// From a tuple of values, which nothing else refers to, to a tuple of results. `run` is the plan's DirectRun.
static Object run_plan(Object run, Object plan, Object values) {
  const Object results = PyTuple_New(length_of(((Plan*)fields_of(plan))->results));
  if (!results || run_into(run, plan, values, results) == 0) return results;
  Py_DecRef(results);
  return 0;
}

static Object run(Object module, const Object* arguments, int64 count) {
  return run_plan(arguments[0], arguments[1], arguments[2]);
}

static const Method run_method = {"run", run, FAST_CALL};

// Gives the function `run(direct_run, plan, values)`.
EXPORT Object connect_calls(void* (*find)(const char*), void* const* numpy, int64 object_size, int64 tuple_size,
                            Object objects) {
  connect_python(find, numpy, object_size, tuple_size);
  known = *(Known*)fields_of(owned(objects));
#define INTERN(name) names.name = PyUnicode_InternFromString(#name);
  NAMES(INTERN)
  return PyCFunction_NewEx(&run_method, 0, 0);
}
