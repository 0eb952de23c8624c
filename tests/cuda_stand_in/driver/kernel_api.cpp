// Entry points that load modules and launch their kernels.
#include <list>
#include <memory>

#include "../ptx/scheduler.h"
#include "api.h"

using namespace stand_in;

struct CUfunc_st {
    CUmodule module;
    std::string name;
    const Kernel *kernel;
    size_t max_dynamic_shared_bytes;
};

// Never deleted, so that a graph which outlives its module can be told so.
struct CUmod_st {
    std::unique_ptr<Module> loaded;
    std::list<CUfunc_st> functions;
};

namespace {

int attribute_value(CUfunction function, CUfunction_attribute attribute) {
    switch (attribute) {
        case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return function->kernel->max_threads;
        case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return function->kernel->shared_bytes;
        case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function->max_dynamic_shared_bytes;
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

void check_launch(const Launch &launch, size_t max_dynamic_shared_bytes) {
    const auto &[name, kernel, grid, block, dynamic_shared_bytes, arguments] = launch;
    require_within("grid.x", grid.x, MAX_GRID.x);
    require_within("grid.y", grid.y, MAX_GRID.y);
    require_within("grid.z", grid.z, MAX_GRID.z);
    require_within("block.x", block.x, MAX_BLOCK.x);
    require_within("block.y", block.y, MAX_BLOCK.y);
    require_within("block.z", block.z, MAX_BLOCK.z);
    unsigned threads = block.x * block.y * block.z;
    require_within("the block's size", threads, std::min(kernel->max_threads, MAX_THREADS));
    require(dynamic_shared_bytes <= max_dynamic_shared_bytes, name + " uses more shared memory than it has asked for");
}

// They come as a list of addresses, or in one buffer, each at the next multiple of its alignment.
std::vector<std::string> arguments_for(CUfunction function, void **addresses, void **extra) {
    std::vector<std::string> arguments;
    if (addresses || !extra) {
        for (const Variable *parameter : function->kernel->parameters) {
            require(addresses, function->name + " got no arguments");
            arguments.emplace_back(static_cast<char *>(*addresses++), parameter->region.size);
        }
        return arguments;
    }
    bool packed = extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER && extra[2] == CU_LAUNCH_PARAM_BUFFER_SIZE;
    require(packed, "the stand-in lacks these extra options", CUDA_ERROR_NOT_SUPPORTED);
    std::string buffer(static_cast<char *>(extra[1]), *static_cast<size_t *>(extra[3]));
    size_t end = 0;
    for (const Variable *parameter : function->kernel->parameters) {
        size_t start = (end + parameter->alignment - 1) / parameter->alignment * parameter->alignment;
        arguments.push_back(buffer.substr(std::min(start, buffer.size()), parameter->region.size));
        end = start + parameter->region.size;
    }
    require(end == buffer.size(), function->name + " takes " + std::to_string(end) + " bytes of arguments, but got " +
                                      std::to_string(buffer.size()));
    return arguments;
}

}  // namespace

Operation stand_in::kernel_operation(const CUDA_KERNEL_NODE_PARAMS &given) {
    CUfunction function = given.func;
    Triple grid{given.gridDimX, given.gridDimY, given.gridDimZ}, block{given.blockDimX, given.blockDimY, given.blockDimZ};
    Launch launch{function->name, function->kernel, grid, block, given.sharedMemBytes,
                  arguments_for(function, given.kernelParams, given.extra)};
    check_launch(launch, function->max_dynamic_shared_bytes);
    return [launch, module = function->module] {
        if (!module->loaded) throw Error{CUDA_ERROR_LAUNCH_FAILED, "the module of " + launch.name + " was unloaded"};
        run_kernel(*module->loaded, launch);
    };
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned option_count, CUjit_option *options,
                            void **values) {
    // pycuda reads back the logs' lengths, even after a failure.
    for (unsigned i = 0; i < option_count; i++)
        if (options[i] == CU_JIT_INFO_LOG_BUFFER_SIZE_BYTES ||
            options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
            values[i] = nullptr;
    return call([&] {
        std::string_view text = static_cast<const char *>(image);
        require(text.find(".version") != text.npos, "the stand-in loads only PTX", CUDA_ERROR_INVALID_IMAGE);
        *module = new CUmod_st{std::make_unique<Module>(text)};
    });
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return cuModuleLoadDataEx(module, image, 0, nullptr, nullptr);
}

CUresult cuModuleUnload(CUmodule module) {
    return call(Needs::context, [&] {
        run_queue();
        module->loaded.reset();
    });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return call([&] {
        auto found = module->loaded->kernels.find(name);
        bool exists = found != module->loaded->kernels.end();
        require(exists, std::string("there is no extern \"C\" kernel named ") + name, CUDA_ERROR_NOT_FOUND);
        const Kernel &kernel = found->second;
        require(kernel.shared_bytes <= DEFAULT_SHARED_BYTES, found->first + " uses too much shared memory");
        module->functions.push_back({module, name, &kernel, DEFAULT_SHARED_BYTES - kernel.shared_bytes});
        *function = &module->functions.back();
    });
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    return call([&] { *value = attribute_value(function, attribute); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    return call([&] {
        if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
        bool known = attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        require(known, "the stand-in lacks this function attribute", CUDA_ERROR_NOT_SUPPORTED);
        bool fits = value >= 0 && function->kernel->shared_bytes + value <= MAX_SHARED_BYTES;
        require(fits, function->name + " asks for too much shared memory");
        function->max_dynamic_shared_bytes = value;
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
        submit(stream, kernel_operation({function, grid_x, grid_y, grid_z, block_x, block_y, block_z,
                                         dynamic_shared_bytes, addresses, extra}));
        kernel_launches++;
    });
}
