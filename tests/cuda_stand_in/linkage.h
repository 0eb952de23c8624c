// The macros that translate.py writes into a module, to tie its kernels and shared arrays to the driver.

// The linker marks the module's ends with these.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];

namespace stand_in {

// The driver owns each shared array, and learns of it when the module is loaded.
template <class Array, size_t alignment, const SharedName &name>
inline void *const shared_address = declare_shared(name, sizeof(Array), alignment);

template <class Array, size_t alignment, const SharedName &name> STAND_IN_UNCHECKED Array &shared_array() {
    return *static_cast<Array *>(shared_address<Array, alignment, name>);
}

// Arguments arrive in one buffer, each at the next multiple of its alignment.
template <class... Parameters> struct Layout {
    size_t offsets[sizeof...(Parameters) + 1] = {}, bytes = 0;

    constexpr Layout() {
        size_t sizes[] = {sizeof(Parameters)..., 0}, alignments[] = {alignof(Parameters)..., 0};
        for (size_t i = 0; i < sizeof...(Parameters); i++) {
            offsets[i] = (bytes + alignments[i] - 1) / alignments[i] * alignments[i];
            bytes = offsets[i] + sizes[i];
        }
    }
};

template <auto kernel, size_t... positions> struct Caller {
    template <class... Parameters> STAND_IN_UNCHECKED static void run(const char *packed) {
        static constexpr Layout<Parameters...> layout;
        forget_copies();
        kernel(*reinterpret_cast<const Parameters *>(packed + layout.offsets[positions])...);
    }
};

// The last parameter swallows the second launch bound, which only guides register allocation.
template <auto kernel, class... Parameters>
constexpr Kernel describe(void (*)(Parameters...), unsigned max_threads, unsigned = 0) {
    auto run = Caller<kernel, __integer_pack(sizeof...(Parameters))...>::template run<Parameters...>;
    return {run, Layout<Parameters...>().bytes, max_threads, STAND_IN_CHECKS, __ehdr_start, _end};
}

}  // namespace stand_in

// Makes `array` a reference to shared memory, with the type and alignment of that member of `Declaration`.
#define STAND_IN_SHARED(Declaration, array)                                 \
    static constexpr stand_in::SharedName array##_id_{__func__, #array};  \
    auto &array =                                                           \
        stand_in::shared_array<decltype(Declaration::array), __alignof__(Declaration::array), array##_id_>();

// The launch accounts for these bytes, so they belong to no function.
#define STAND_IN_DYNAMIC_SHARED(array, bytes)                      \
    static constexpr stand_in::SharedName array##_id_{"", #array}; \
    auto &array = stand_in::shared_array<char[bytes], 128, array##_id_>();

#define STAND_IN_KERNEL(name, ...)                                                                   \
    extern "C" __attribute__((visibility("default"))) const stand_in::Kernel stand_in_kernel_##name = \
        stand_in::describe<name>(name, __VA_ARGS__);
