// Entry points for the device, its one context and errors, and those that only tests call.
#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "../ptx/checker.h"
#include "../ptx/traffic.h"
#include "api.h"

using namespace stand_in;

namespace {

int attribute_value(CUdevice_attribute attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return 0;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
        case CU_DEVICE_ATTRIBUTE_INTEGRATED: return 0;
        case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return WARP_SIZE;
        case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return MAX_THREADS;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return DEFAULT_SHARED_BYTES;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return MAX_SHARED_BYTES;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return MAX_SHARED_BYTES + 1024;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return MAX_BLOCK.x;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return MAX_BLOCK.y;
        case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return MAX_BLOCK.z;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return MAX_GRID.x;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return MAX_GRID.y;
        case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return MAX_GRID.z;
        default: throw Error{CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks this device attribute"};
    }
}

const char *error_name(CUresult code) {
#define NAMED(name) case name: return #name
    switch (code) {
        NAMED(CUDA_SUCCESS);
        NAMED(CUDA_ERROR_INVALID_VALUE);
        NAMED(CUDA_ERROR_OUT_OF_MEMORY);
        NAMED(CUDA_ERROR_NOT_INITIALIZED);
        NAMED(CUDA_ERROR_INVALID_DEVICE);
        NAMED(CUDA_ERROR_INVALID_IMAGE);
        NAMED(CUDA_ERROR_INVALID_PTX);
        NAMED(CUDA_ERROR_INVALID_CONTEXT);
        NAMED(CUDA_ERROR_INVALID_HANDLE);
        NAMED(CUDA_ERROR_ILLEGAL_STATE);
        NAMED(CUDA_ERROR_NOT_FOUND);
        NAMED(CUDA_ERROR_NOT_READY);
        NAMED(CUDA_ERROR_ILLEGAL_ADDRESS);
        NAMED(CUDA_ERROR_MISALIGNED_ADDRESS);
        NAMED(CUDA_ERROR_LAUNCH_FAILED);
        NAMED(CUDA_ERROR_NOT_SUPPORTED);
        default: return nullptr;
    }
#undef NAMED
}

const auto THE_CONTEXT = reinterpret_cast<CUcontext>(&context_references);

}  // namespace

// Errors

CUresult cuGetErrorName(CUresult code, const char **name) {
    *name = error_name(code);
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// pycuda puts this string in its exception, so it carries the details of the thread's last failure.
CUresult cuGetErrorString(CUresult code, const char **text) {
    if (!code || code != last_error.code) return cuGetErrorName(code, text);
    *text = last_error.detail.c_str();
    return CUDA_SUCCESS;
}

namespace stand_in {

// The body of every function that pycuda links to and these files don't define.
int unsupported(const char *name) {
    last_error = {CUDA_ERROR_NOT_SUPPORTED, std::string("the stand-in lacks ") + name};
    return last_error.code;
}

}  // namespace stand_in

// NVRTC looks for a driver and asks it for private tables. It does without them if refused.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}

// cuda-bindings asks for each function by its plain name, and expects the newest version.
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = nullptr;
    for (const char *version : {"_v3", "_v2", ""})
        if (!*function) *function = dlsym(self, (name + std::string(version)).c_str());
    return CUDA_SUCCESS;
}

// The device

CUresult cuInit(unsigned) {
    return call(Needs::nothing, [] { driver_initialised = true; });
}

CUresult cuDriverGetVersion(int *version) {
    return call(Needs::nothing, [&] { *version = 13000; });
}

CUresult cuDeviceGetCount(int *count) {
    return call(Needs::driver, [&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return call(Needs::driver, [&] {
        require(ordinal == 0, "the only device is number 0", CUDA_ERROR_INVALID_DEVICE);
        *device = 0;
    });
}

CUresult cuDeviceGetName(char *name, int capacity, CUdevice) {
    return call(Needs::driver, [&] { snprintf(name, capacity, "CUDA stand-in on the CPU"); });
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice) {
    return call(Needs::driver, [&] { memset(uuid, 7, sizeof *uuid); });
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    return call(Needs::driver, [&] { *bytes = DEVICE_BYTES; });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice) {
    return call(Needs::driver, [&] { *value = attribute_value(attribute); });
}

CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice) {
    return call(Needs::driver, [&] {
        *major = attribute_value(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        *minor = attribute_value(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    });
}

// The primary context

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) {
    return call(Needs::driver, [&] {
        context_references++;
        *context = THE_CONTEXT;
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
    return call(Needs::driver, [] {
        require(context_references > 0, "the context is not retained", CUDA_ERROR_INVALID_CONTEXT);
        if (--context_references) return;
        discard_all_work();
        release_all_global();
    });
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return call(Needs::driver, [&] {
        require(context == THE_CONTEXT, "this is not a context", CUDA_ERROR_INVALID_CONTEXT);
        pushed_contexts++;
    });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    return call(Needs::driver, [&] {
        require(pushed_contexts > 0, "this thread has no context to pop", CUDA_ERROR_INVALID_CONTEXT);
        pushed_contexts--;
        if (context) *context = THE_CONTEXT;
    });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return call(Needs::driver, [&] { *context = pushed_contexts ? THE_CONTEXT : nullptr; });
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return call(Needs::context, [&] { *device = 0; });
}

CUresult cuCtxSynchronize() {
    return call([] { synchronize(); });
}

// For tests

EXPORT void stand_in_clear_fault() { call(Needs::nothing, discard_all_work); }

// In the order of the fields of cuda_stand_in.Counts.
EXPORT void stand_in_counts(size_t *counts) {
    std::lock_guard lock(driver_mutex);
    for (size_t count : {kernel_launches, graph_instantiations, graph_launches, live_allocations,
                         last_queued - last_finished})
        *counts++ = count;
}

// With 0 it stops counting. It returns the report so far, which lasts until the next call.
EXPORT const char *stand_in_count_traffic(size_t instructions) {
    static std::string report;
    std::lock_guard lock(driver_mutex);
    instructions_to_count = instructions;
    checking = instructions == 0 || instructions == SIZE_MAX;
    report = std::exchange(traffic_report, "");
    return report.c_str();
}
