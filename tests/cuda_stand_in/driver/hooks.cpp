// Checked kernels are compiled with g++'s sanitizers but not linked to them. These functions answer instead.
#include "banks.h"
#include "checker.h"

using namespace stand_in;

// -fsanitize=thread: called before every load and store.

#define ACCESS_HOOK(kind, bytes)                                                     \
    EXPORT void __tsan_##kind##bytes(void *address) {                                \
        check_access<Kind::kind>(address, bytes);                                    \
        if (counting_banks) note_banks(__builtin_return_address(0), address, bytes); \
    }
#define ACCESS_HOOKS(bytes) ACCESS_HOOK(read, bytes) ACCESS_HOOK(write, bytes)

EXPORT void stand_in_count_banks(bool on) { counting_banks = on; }

ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
EXPORT void __tsan_read_range(void *address, size_t bytes) { check_access<Kind::read>(address, bytes); }
EXPORT void __tsan_write_range(void *address, size_t bytes) { check_access<Kind::write>(address, bytes); }
EXPORT void __tsan_init() {}

void stand_in::check_atomic(void *address, size_t bytes) {
    if (running.launch->kernel->checked) check_access<Kind::atomic>(address, bytes);
}

// The other sanitizers: called only on a fault, with a record that begins with its place in the source.

struct SourceLocation {
    const char *file;
    unsigned line;

    std::string text() const { return file + (":" + std::to_string(line)); }
};

EXPORT void __ubsan_handle_out_of_bounds_abort(void *location, void *) {
    auto where = static_cast<SourceLocation *>(location)->text();
    fault(CUDA_ERROR_ILLEGAL_ADDRESS, "out-of-bounds array index at " + where);
}

EXPORT void __ubsan_handle_type_mismatch_v1_abort(void *location, void *) {
    auto where = static_cast<SourceLocation *>(location)->text();
    fault(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned address at " + where);
}

// A GPU would go on with a meaningless quotient, and the CPU would kill the process.
EXPORT void __ubsan_handle_divrem_overflow_abort(void *location, void *, void *) {
    auto where = static_cast<SourceLocation *>(location)->text();
    fault(CUDA_ERROR_LAUNCH_FAILED, "integer division by zero at " + where);
}
