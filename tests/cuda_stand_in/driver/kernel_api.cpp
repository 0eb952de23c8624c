// Entry points that load modules and launch their kernels.
#include <dlfcn.h>

#include <cstring>
#include <list>
#include <map>
#include <string_view>

#include "api.h"
#include "scheduler.h"

using namespace stand_in;

namespace {

// Stays loaded for good. It holds no state between blocks, so modules of the same source can share it.
struct Library {
    void *handle;
    std::map<std::string, size_t> shared_bytes_by_function;
};

std::map<std::string, Library> libraries;
Library *library_being_loaded;

Library &load_library(const std::string &path) {
    Library &library = libraries[path];
    library_being_loaded = &library;
    if (!library.handle) library.handle = dlopen(path.c_str(), RTLD_NOW);
    if (!library.handle) throw Error{CUDA_ERROR_INVALID_IMAGE, dlerror()};
    return library;
}

}  // namespace

void *stand_in::declare_shared(const SharedName &name, size_t size, size_t alignment) {
    library_being_loaded->shared_bytes_by_function[name.function] += size;
    return allocate_shared(name, size, alignment);
}

struct CUfunc_st {
    CUmodule module;
    std::string name;
    const Kernel *kernel;
    size_t shared_bytes, shared_limit = MAX_SHARED_BYTES;
};

// Never deleted, so that a graph which outlives its module can be told so.
struct CUmod_st {
    Library &library;
    std::list<CUfunc_st> functions;
    bool unloaded = false;
};

namespace {

int attribute_value(CUfunction function, CUfunction_attribute attribute) {
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return function->kernel->max_threads;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function->shared_bytes;
        case CU_FUNC_ATTRIBUTE_NUM_REGS: return 32;  // only NVIDIA's compiler knows these two
        case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return 0;
        default: throw Error{CUDA_ERROR_NOT_SUPPORTED, "the stand-in lacks this function attribute"};
    }
}

void require_within(const char *what, size_t value, size_t limit) {
    if (value >= 1 && value <= limit) return;
    std::string range = "from 1 to " + std::to_string(limit);
    throw Error{CUDA_ERROR_INVALID_VALUE, what + (" is " + std::to_string(value)) + ", but must be " + range};
}

void check_launch(const Launch &launch, size_t shared_bytes, size_t shared_limit) {
    const auto &[name, kernel, grid, block, arguments] = launch;
    require_within("grid.x", grid.x, MAX_GRID.x);
    require_within("grid.y", grid.y, MAX_GRID.y);
    require_within("grid.z", grid.z, MAX_GRID.z);
    require_within("block.x", block.x, MAX_BLOCK.x);
    require_within("block.y", block.y, MAX_BLOCK.y);
    require_within("block.z", block.z, MAX_BLOCK.z);
    unsigned threads = block.x * block.y * block.z;
    require_within("the block's size", threads, std::min(kernel->max_threads, MAX_THREADS));
    require(shared_bytes <= shared_limit, name + " uses too much shared memory");
    require(arguments.size() == kernel->argument_bytes,
            name + " takes " + std::to_string(kernel->argument_bytes) + " bytes of arguments, but got " +
                std::to_string(arguments.size()));
}

std::string packed_arguments(const Kernel &kernel, void **addresses, void **extra) {
    if (addresses) {  // taken to be those of pointers
        std::string packed;
        while (packed.size() < kernel.argument_bytes) packed.append(static_cast<char *>(*addresses++), sizeof(char *));
        return packed;
    }
    bool packed = extra && extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER &&
                  extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE;
    require(packed, "the stand-in takes arguments only in one buffer", CUDA_ERROR_NOT_SUPPORTED);
    return {static_cast<const char *>(extra[1]), *static_cast<size_t *>(extra[3])};
}

// Nothing sees an unchecked kernel's writes, so whatever it was given may be initialised now.
void assume_arguments_written(const std::string &arguments) {
    for (size_t offset = 0; offset + sizeof(char *) <= arguments.size(); offset += sizeof(char *)) {
        char *address;
        memcpy(&address, arguments.data() + offset, sizeof address);
        if (Region *region = region_near(address)) region->fully_initialised = true;
    }
}

}  // namespace

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count, CUjit_option *options,
                            void **values) {
    // pycuda reads back the logs' lengths, even after a failure.
    for (unsigned i = 0; i < option_count; i++)
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
            options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = nullptr;
    return call([&] {
        constexpr std::string_view prefix = "stand-in:";
        std::string_view text = static_cast<const char *>(image);
        require(text.starts_with(prefix), "the image is not from compile_for_host", CUDA_ERROR_INVALID_IMAGE);
        *module = new CUmod_st{load_library(std::string(text.substr(prefix.size())))};
    });
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

CUresult cuModuleUnload(CUmodule module) {
    return call(Needs::context, [&] {
        run_queue();
        module->unloaded = true;
    });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return call([&] {
        Library &library = module->library;
        void *kernel = dlsym(library.handle, (std::string("stand_in_kernel_") + name).c_str());
        // The second look-up fails if the name is mangled, as it would on a GPU.
        bool found = kernel && dlsym(library.handle, name);
        require(found, std::string("there is no extern \"C\" kernel named ") + name, CUDA_ERROR_NOT_FOUND);
        size_t shared_bytes = library.shared_bytes_by_function[name];
        module->functions.push_back({module, name, static_cast<const Kernel *>(kernel), shared_bytes});
        *function = &module->functions.back();
    });
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return call([&] { *value = attribute_value(function, attribute); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return call([&] {
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, "the stand-in lacks this function attribute",
                CUDA_ERROR_NOT_SUPPORTED);
        require_within("the shared memory", function->shared_bytes + value, MAX_SHARED_BYTES_ON_REQUEST);
        function->shared_limit = function->shared_bytes + value;
    });
}

// pycuda calls this before each launch, and then gives the shape again.
CUresult cuFuncSetBlockShape(CUfunction, int, int, int) {
    return call([] {});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes,
                        CUstream stream, void **addresses, void **extra) {
    return call([&] {
        uint3 grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
        Launch launch{function->name, function->kernel, grid, block, packed_arguments(*function->kernel, addresses, extra)};
        check_launch(launch, function->shared_bytes + dynamic_shared_bytes, function->shared_limit);
        submit(stream, [launch, module = function->module] {
            if (module->unloaded)
                throw Error{CUDA_ERROR_LAUNCH_FAILED, "the module of " + launch.name + " was unloaded"};
            if (!launch.kernel->checked) assume_arguments_written(launch.arguments);
            run_kernel(launch);
        });
        if (!is_capturing(stream)) kernel_launches++;
    });
}
