#include "module.h"

#include <cxxabi.h>

#include <cstdlib>

namespace stand_in {
namespace {

// "tile", for the mangled name of matmul::tile.
std::string name_in_source(const std::string &symbol) {
    char *demangled = symbol.starts_with("_Z") ? abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr) : nullptr;
    std::string name = demangled ? demangled : symbol;
    free(demangled);
    return name.substr(name.rfind(':') + 1);
}

}  // namespace

Variable &Module::add_variable(const std::string &name, Space space, size_t size, size_t alignment) {
    require(size < SLOT_BYTES / 2, name + " is too large for the stand-in", CUDA_ERROR_INVALID_PTX);
    Region region{
        .begin = static_cast<char *>(calloc(space == Space::local ? MAX_THREADS : 1, size)),
        .size = size,
        .space = space,
        .name = space == Space::local ? "local memory" : "array " + name_in_source(name),
        .cells = space == Space::global || space == Space::shared ? blank_cells(size / 4 + 1) : nullptr,
        .fully_initialised = space == Space::global,
    };
    if (space == Space::shared) region.name = "shared " + region.name;
    // It gets the alignment that it asked for and no more, so a missing __align__(16) shows.
    Word address = FIRST_SLOT + variables.size() * SLOT_BYTES + SLOT_BYTES / 2 + alignment;
    return *variables.emplace_back(new Variable{region, address, alignment});
}

Module::~Module() {
    for (auto &variable : variables) {
        free(variable->region.begin);
        free(variable->region.cells);
    }
}

std::string Module::place_of(const Instruction &instruction) const {
    auto text = [&](Line line) {
        const std::string &path = files.at(line.file);
        return path.substr(path.rfind('/') + 1) + ":" + std::to_string(line.number);
    };
    if (!instruction.line.file) return "instruction " + std::to_string(&instruction - code.data());
    return text(instruction.line) + (instruction.caller.file ? " from " + text(instruction.caller) : "");
}

}  // namespace stand_in
