// The methods that serve a warm call of a `jit` function, and `np.asarray` of its result. It is part of pool.c, and
// follows the conventions of calls.c. Whatever they don't recognize, they leave to Python.

typedef struct { Object kind, example, is_data; } Form;
typedef struct { Object way, holder, key, expected, may_be_equal; } Guard;
typedef struct { Object forms, guards, run, lasting_plan, result_type, build, was_used; } Shortcut;
enum { CALL, ATTRIBUTE, ITEM, CELL, CODE, DEFAULTS, KEYWORD_DEFAULTS };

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
  for (int place = 0; place < count; place++)
    data_count += ((Form*)record_at(shortcut->forms, place))->is_data == known.yes;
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

static const Method call_operator = {"__call__", call, FAST_CALL | TAKES_KEYWORDS};
static const Method array_method = {"__array__", to_numpy, FAST_CALL | TAKES_KEYWORDS};

EXPORT Object call_operator_for(Object type) { return PyDescr_NewMethod(type, &call_operator); }
EXPORT Object array_method_for(Object type) { return PyDescr_NewMethod(type, &array_method); }
