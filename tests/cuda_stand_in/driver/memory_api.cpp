// Entry points that allocate, copy and fill memory.
#include <cstring>
#include <set>

#include "../ptx/checker.h"
#include "api.h"
#include "memory.h"

using namespace stand_in;

namespace {

// Checked when the call is made and again when it runs, since a graph can outlive its buffers.
struct DeviceRange {
    char *begin;
    size_t size;

    DeviceRange(CUdeviceptr address, size_t size) : begin(reinterpret_cast<char *>(address)), size(size) {
        if (size) region();
    }

    Region &region() const {
        Region *region = region_near(begin);
        require(region && region->holds(begin, size), "the range is not inside one device allocation");
        return *region;
    }

    void read(void *destination) const {
        if (!size) return;
        region();
        memmove(destination, begin, size);
    }

    void write(const void *source) const {
        if (!size) return;
        region().mark_initialised(begin, size);
        memmove(begin, source, size);
    }

    void fill(unsigned char value) const {
        if (!size) return;
        region().mark_initialised(begin, size);
        memset(begin, value, size);
    }
};

std::set<const void *> pinned;

}  // namespace

CUresult cuMemAllocHost(void **address, size_t size) {
    return call([&] { pinned.insert(*address = malloc(size)); });
}

CUresult cuMemFreeHost(void *address) {
    return call(Needs::context, [&] {
        require(pinned.erase(address), "this is not pinned memory");
        run_queue();
        free(address);
    });
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    return call([&] {
        require(size > 0, "an allocation can't be empty");
        *address = reinterpret_cast<CUdeviceptr>(allocate_global(size, checking));
    });
}

CUresult cuMemFree(CUdeviceptr address) {
    return call(Needs::context, [&] {
        auto begin = reinterpret_cast<char *>(address);
        Region *region = region_near(begin);
        require(region && region->begin == begin, "this is not the start of a live allocation");
        run_queue();  // the real call also waits for work that may use the memory
        release(*region);
    });
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    return call([&] {
        *free_bytes = DEVICE_BYTES - allocated_bytes;
        *total_bytes = DEVICE_BYTES;
    });
}

CUresult cuMemcpyHtoD(CUdeviceptr destination, const void *source, size_t size) {
    return call([&] {
        synchronize();
        DeviceRange(destination, size).write(source);
    });
}

CUresult cuMemcpyDtoH(void *destination, CUdeviceptr source, size_t size) {
    return call([&] {
        synchronize();
        DeviceRange(source, size).read(destination);
    });
}

// A pageable source is staged before the call returns.
CUresult cuMemcpyHtoDAsync(CUdeviceptr destination, const void *source, size_t size, CUstream stream) {
    return call([&] {
        DeviceRange range(destination, size);
        if (pinned.contains(source)) return submit(stream, [=] { range.write(source); });
        std::string staged(static_cast<const char *>(source), size);
        submit(stream, [range, staged = std::move(staged)] { range.write(staged.data()); });
    });
}

// A real driver may finish this before it returns. Deferring it shows a caller that counts on that.
CUresult cuMemcpyDtoHAsync(void *destination, CUdeviceptr source, size_t size, CUstream stream) {
    return call([&] { submit(stream, [=, range = DeviceRange(source, size)] { range.read(destination); }); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr destination, CUdeviceptr source, size_t size, CUstream stream) {
    return call([&] {
        DeviceRange to(destination, size), from(source, size);
        submit(stream, [=] {
            std::string bytes(size, 0);
            from.read(bytes.data());
            to.write(bytes.data());
        });
    });
}

CUresult cuMemsetD8Async(CUdeviceptr destination, unsigned char value, size_t size, CUstream stream) {
    return call([&] { submit(stream, [=, range = DeviceRange(destination, size)] { range.fill(value); }); });
}

CUresult cuMemsetD8(CUdeviceptr destination, unsigned char value, size_t size) {
    return cuMemsetD8Async(destination, value, size, nullptr);
}
