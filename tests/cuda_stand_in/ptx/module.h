// A parsed PTX file: one list of instructions for all its kernels and functions, and its variables.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>

#include "opcode.h"

namespace stand_in {

constexpr unsigned WARP_SIZE = 32, MAX_THREADS = 1024;
constexpr size_t DEFAULT_SHARED_BYTES = 48 << 10, MAX_SHARED_BYTES = 227 << 10;

struct Triple {
    unsigned x, y, z;
};

struct alignas(64) Lanes : std::array<Word, WARP_SIZE> {};

// Numbers, labels and variables' addresses are constants, with the same value in every lane.
struct Operand {
    unsigned index : 30, is_constant : 1, negated : 1;

    bool operator==(const Operand &) const = default;
};

// In the CUDA source. Files are numbered from 1.
struct Line {
    unsigned file, number;
};

// Vectors are flattened into their elements, and an address into a base and an offset.
struct Instruction {
    const Opcode *opcode;
    std::vector<Operand> operands;
    std::optional<Operand> guard;
    Line line, caller;  // the second is where its function was inlined
};

// A warp's first registers hold these.
constexpr const char *SPECIAL_REGISTERS[] = {
    "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",   "%ntid.z", "%ctaid.x",
    "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid",
};
constexpr unsigned FIRST_BLOCK_REGISTER = 6;

// Each variable lies in the middle of a slot of low addresses, so that a stray access can't pass for one to its
// neighbour. An address thus means the same in every state space. Shared ones fit into 32 bits, as on a GPU.
constexpr Word SLOT_BYTES = 4 << 20, FIRST_SLOT = 1 << 30;

struct Variable {
    Region region;  // a local one has a copy for each thread, one after another
    Word address;
    size_t alignment;
};

struct Kernel {
    unsigned start;
    std::vector<Variable *> parameters;
    unsigned max_threads = MAX_THREADS;
    size_t shared_bytes = 0;
};

struct Module {
    std::vector<Instruction> code;
    std::vector<Lanes> constants;
    std::vector<unsigned> mentions;  // of each register; one that is mentioned only once is never read
    std::vector<std::unique_ptr<Variable>> variables;  // by slot
    Variable *dynamic_shared = nullptr;
    std::map<std::string, Kernel> kernels;
    std::map<unsigned, std::string> files;

    explicit Module(std::string_view ptx);
    Module(const Module &) = delete;
    ~Module();

    Variable &add_variable(const std::string &name, Space space, size_t size, size_t alignment);

    // As "vectors.cl:43 from tiles.cl:31", if it was compiled with line information.
    std::string place_of(const Instruction &instruction) const;
};

}  // namespace stand_in
