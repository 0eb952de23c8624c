// How the driver's parts report failure. An entry point turns it into a CUresult and an error string.
#pragma once

#include <string>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace stand_in {

struct Error {
    CUresult code = CUDA_SUCCESS;
    std::string detail;
};

inline void require(bool condition, const std::string &otherwise, CUresult code = CUDA_ERROR_INVALID_VALUE) {
    if (!condition) throw Error{code, otherwise};
}

}  // namespace stand_in
