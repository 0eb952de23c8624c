// A call from numpy to numpy that takes no Python. It is part of pool.c, and runs with the GIL.
//
// Each struct of Objects is a NamedTuple of calls.py, which explains its fields. As in CPython, a function that has
// raised returns no object, or a negative number.

#include "python.h"

typedef struct { Object ndarray, byte, yes, none, ellipsis, attribute_error, count_references, trace, changes; } Known;
typedef struct { Object own, cells, is_copied, spares, size; } Port;
typedef struct { Object arguments, results, launches, is_brief, is_self_contained, has_state, pool, acquire, release; } Plan;
typedef struct { Object kind, example, is_data; } Form;
typedef struct { Object way, holder, key, expected, may_be_equal; } Guard;
typedef struct { Object forms, guards, run, lasting_plan, result_type, build, was_used; } Shortcut;
enum { CALL, ATTRIBUTE, ITEM, CELL, CODE, DEFAULTS, KEYWORD_DEFAULTS };

#define NAMES(X)                                                                         \
  X(plan) X(seen_changes) X(mark_state) X(run_shared) X(_held) X(_in_flight) X(synchronize) \
  X(_shortcuts) X(_call) X(_values) X(_to_numpy)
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

// Running a plan.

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
  const Object array = PyArray_NewFromDescr(known.ndarray, owned(own->dtype), own->ndim, own->shape, 0, data, WRITEABLE, 0);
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

static void run_briefly(const Plan* plan) {
  const Array* launches = array_of(plan->launches);
  run_untimed((const Launch*)launches->data, launches->shape[0] / sizeof(Launch));
}

static int run_under_the_lock(Object run, Object plan_object, Object values, Object results) {
  const Plan* plan = fields_of(plan_object);
  const int is_busy = has_true_attribute(plan->pool, names._held) || has_true_attribute(plan->pool, names._in_flight);
  if (is_busy && !succeeded(call_method(plan->pool, names.synchronize, 0, 0, 0))) return -1;
  point(plan->arguments, values);
  point(plan->results, results);
  copy(plan->arguments, values, 1);
  if (plan->is_brief == known.yes) {
    run_briefly(plan);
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
    run_briefly(plan);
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

// Taking a shortcut. A test gives 1 if it passes, and 0 if Python has to look at the call.

// The value that the plan takes for an argument, if that has the form.
static Object value_of(Object argument, const Form* form, Object result_type) {
  if (form->kind != known.ndarray) {
    const int fits = type_of(argument) == form->kind &&
                     (form->is_data == known.yes || PyObject_RichCompareBool(argument, form->example, EQUAL) > 0);
    return fits ? owned(argument) : 0;
  }
  const Object value = type_of(argument) == result_type ? PyObject_GetAttr(argument, names._values) : owned(argument);
  if (value && has_layout_of(value, form->example)) return value;
  Py_DecRef(value);
  return 0;
}

static int holds(const Guard* guard) {
  Object found;
  switch (PyLong_AsSsize_t(guard->way)) {
    case ITEM: return PyDict_GetItemWithError(guard->holder, guard->key) == guard->expected;
    case CODE: return PyFunction_GetCode(guard->holder) == guard->expected;
    case DEFAULTS: return (PyFunction_GetDefaults(guard->holder) ?: known.none) == guard->expected;
    case KEYWORD_DEFAULTS: return (PyFunction_GetKwDefaults(guard->holder) ?: known.none) == guard->expected;
    case CELL: found = PyCell_Get(guard->holder); break;
    case ATTRIBUTE: found = PyObject_GetAttr(guard->holder, guard->key); break;
    default: found = PyObject_Vectorcall(guard->holder, 0, 0, 0);
  }
  const int is_same = found == guard->expected || (found && guard->may_be_equal == known.yes &&
                                                   PyObject_RichCompareBool(found, guard->expected, EQUAL) > 0);
  Py_DecRef(found);
  return is_same;
}

// The run's plan, unless an array has changed since the run last looked at its weights.
static Object current_plan(const Shortcut* shortcut) {
  if (shortcut->lasting_plan != known.none) return owned(shortcut->lasting_plan);
  const Object seen = PyObject_GetAttr(shortcut->run, names.seen_changes);
  const int is_current = seen && PyObject_RichCompareBool(seen, PyList_GetItem(known.changes, 0), EQUAL) > 0;
  Py_DecRef(seen);
  return is_current ? PyObject_GetAttr(shortcut->run, names.plan) : 0;
}

// The tuple of values for the plan, if the arguments have the shortcut's forms and its guards hold.
static Object values_for(const Shortcut* shortcut, const Object* arguments, int64 count) {
  if (count != length_of(shortcut->forms)) return 0;
  int64 data_count = 0;
  for (int place = 0; place < count; place++) data_count += ((Form*)record_at(shortcut->forms, place))->is_data == known.yes;
  const Object values = PyTuple_New(data_count);
  int serves = values != 0;
  for (int place = 0, filled = 0; serves && place < count; place++) {
    const Form* form = record_at(shortcut->forms, place);
    const Object value = value_of(arguments[place], form, shortcut->result_type);
    serves = value != 0;
    if (form->is_data == known.yes) items_of(values)[filled++] = value;
    else Py_DecRef(value);
  }
  for (int place = 0; serves && place < length_of(shortcut->guards); place++)
    serves = holds(record_at(shortcut->guards, place));
  if (!serves) Py_DecRef(values);
  return serves ? values : 0;
}

// As Result.holding, for each array of the tuple.
static int wrap(Object results, Object result_type) {
  for (Object* item = items_of(results); item < items_of(results) + length_of(results); item++) {
    const Object values = *item;
    array_of(values)->flags &= ~WRITEABLE;
    *item = PyType_GenericAlloc(result_type, 0);
    const int status = *item ? PyObject_SetAttr(*item, names._values, values) : -1;
    Py_DecRef(values);
    if (status < 0) return -1;
  }
  return 0;
}

static Object take(const Shortcut* shortcut, Object plan, Object values) {
  *array_of(shortcut->was_used)->data = 1;
  const Object results = run_plan(shortcut->run, plan, values);
  const int is_wrapped = results && wrap(results, shortcut->result_type) == 0;
  const Object tree = is_wrapped ? PyObject_Vectorcall(shortcut->build, &results, 1, 0) : 0;
  Py_DecRef(results);
  return tree;
}

static int is_tracing(void) {
  Object trace = 0;
  PyContextVar_Get(known.trace, 0, &trace);
  Py_DecRef(trace);
  return trace != known.none;
}

// A test that found no attribute has only failed. Any other error, such as an interrupt, goes to the caller.
static Object leave_to_python(Object object, Object name, const Object* arguments, int64 count, Object keywords) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(known.attribute_error)) return 0;
  PyErr_Clear();
  return call_method(object, name, arguments, count, keywords);
}

// What Python gets.

// Function.__call__.
static Object call(Object function, const Object* arguments, int64 count, Object keywords) {
  const Object shortcuts = keywords || is_tracing() ? 0 : PyObject_GetAttr(function, names._shortcuts);
  const Shortcut* shortcut;
  Object values = 0;
  for (int place = 0; shortcuts && place < length_of(shortcuts); place++)
    if ((values = values_for(shortcut = record_at(shortcuts, place), arguments, count)) || PyErr_Occurred()) break;
  const Object plan = values ? current_plan(shortcut) : 0;
  const Object tree = plan ? take(shortcut, plan, values) : 0;
  Py_DecRef(plan);
  Py_DecRef(values);
  Py_DecRef(shortcuts);
  return plan ? tree : leave_to_python(function, names._call, arguments, count, keywords);
}

// Result.__array__.
static Object to_numpy(Object result, const Object* arguments, int64 count, Object keywords) {
  const Object values = count || keywords || is_tracing() ? 0 : PyObject_GetAttr(result, names._values);
  return values ?: leave_to_python(result, names._to_numpy, arguments, count, keywords);
}

static Object run(Object module, const Object* arguments, int64 count) {
  return run_plan(arguments[0], arguments[1], arguments[2]);
}

static const Method run_method = {"run", run, FAST_CALL};
static const Method call_operator = {"__call__", call, FAST_CALL | TAKES_KEYWORDS};
static const Method array_method = {"__array__", to_numpy, FAST_CALL | TAKES_KEYWORDS};

// Gives the function `run(direct_run, plan, values)`.
EXPORT Object connect_calls(void* (*find)(const char*), void* const* numpy, int64 object_size, int64 tuple_size,
                            Object objects) {
  connect_python(find, numpy, object_size, tuple_size);
  known = *(Known*)fields_of(owned(objects));
#define INTERN(name) names.name = PyUnicode_InternFromString(#name);
  NAMES(INTERN)
  return PyCFunction_NewEx(&run_method, 0, 0);
}

EXPORT Object call_operator_for(Object type) { return PyDescr_NewMethod(type, &call_operator); }
EXPORT Object array_method_for(Object type) { return PyDescr_NewMethod(type, &array_method); }
