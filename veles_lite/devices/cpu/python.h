// What calls.c needs of CPython and of numpy. Users may have no headers of either, so `connect` is handed the rest.

typedef struct Opaque* Object;

#define PYTHON_FUNCTIONS(X)                                          \
  X(void, Py_IncRef, Object)                                         \
  X(void, Py_DecRef, Object)                                         \
  X(Object, PyCell_Get, Object)                                      \
  X(Object, PyCFunction_NewEx, const void*, Object, Object)          \
  X(int, PyContextVar_Get, Object, Object, Object*)                  \
  X(Object, PyDescr_NewMethod, Object, const void*)                  \
  X(Object, PyDict_GetItemWithError, Object, Object)                 \
  X(void, PyErr_Clear, void)                                         \
  X(int, PyErr_ExceptionMatches, Object)                             \
  X(void, PyErr_Fetch, Object*, Object*, Object*)                    \
  X(Object, PyErr_Occurred, void)                                    \
  X(void, PyErr_Restore, Object, Object, Object)                     \
  X(void, PyEval_RestoreThread, void*)                               \
  X(void*, PyEval_SaveThread, void)                                  \
  X(Object, PyFunction_GetCode, Object)                              \
  X(Object, PyFunction_GetDefaults, Object)                          \
  X(Object, PyFunction_GetKwDefaults, Object)                        \
  X(Object, PyList_GetItem, Object, int64)                           \
  X(int, PyList_SetItem, Object, int64, Object)                      \
  X(int64, PyLong_AsSsize_t, Object)                                 \
  X(Object, PyObject_GetAttr, Object, Object)                        \
  X(int, PyObject_IsTrue, Object)                                    \
  X(int, PyObject_RichCompareBool, Object, Object, int)              \
  X(int, PyObject_SetAttr, Object, Object, Object)                   \
  X(int, PyObject_SetItem, Object, Object, Object)                   \
  X(Object, PyObject_Vectorcall, Object, const Object*, int64, Object) \
  X(Object, PyTuple_New, int64)                                      \
  X(Object, PyType_GenericAlloc, Object, int64)                      \
  X(Object, PyUnicode_InternFromString, const char*)

#define DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
PYTHON_FUNCTIONS(DECLARE)
DECLARE(Object, PyArray_NewFromDescr, Object, Object, int, const int64*, const int64*, void*, int, Object)
DECLARE(int, PyArray_SetBaseObject, Object, Object)

enum { EQUAL = 2, TAKES_KEYWORDS = 2, FAST_CALL = 0x80 };
typedef struct { const char* name; void* function; int flags; const char* doc; } Method;

// An object's head ends with its type. Its size differs between builds of Python, as does the place of a tuple's items.
static int64 head_size, tuple_head_size;

static Object type_of(Object object) { return ((Object*)((char*)object + head_size))[-1]; }
static int64 length_of(Object tuple) { return *(int64*)((char*)tuple + head_size); }
static void* fields_of(Object tuple) { return (char*)tuple + tuple_head_size; }
static Object* items_of(Object tuple) { return fields_of(tuple); }
static void* record_at(Object tuples, int64 place) { return fields_of(items_of(tuples)[place]); }

enum { CONTIGUOUS = 1, ALIGNED = 0x100, WRITEABLE = 0x400 };
typedef struct { char* data; int ndim; int64 *shape, *strides; Object base, dtype; int flags; } Array;

static Array* array_of(Object ndarray) { return (Array*)((char*)ndarray + head_size); }

static Object owned(Object object) {
  Py_IncRef(object);
  return object;
}

// Drops what a call gave. Returns whether it gave anything, and so has raised nothing.
static int succeeded(Object result) {
  Py_DecRef(result);
  return result != 0;
}

static void connect_python(void* (*find)(const char*), void* const* numpy, int64 object_size, int64 tuple_size) {
#define FIND(result, name, ...) name = find(#name);
  PYTHON_FUNCTIONS(FIND)
  PyArray_NewFromDescr = numpy[94], PyArray_SetBaseObject = numpy[282];
  head_size = object_size, tuple_head_size = tuple_size;
}
