// Lanes that part at a branch become paths. The one furthest back runs first, so they meet again where the code does.
#include "scheduler.h"

#include <numeric>

#include "checker.h"
#include "traffic.h"

namespace stand_in {
namespace {

std::string to_string(Triple index) {
    using std::to_string;
    return "(" + to_string(index.x) + ", " + to_string(index.y) + ", " + to_string(index.z) + ")";
}

size_t volume(Triple sizes) { return size_t(sizes.x) * sizes.y * sizes.z; }

Triple unflatten(size_t index, Triple sizes) {
    return {unsigned(index % sizes.x), unsigned(index / sizes.x % sizes.y), unsigned(index / sizes.x / sizes.y)};
}

class Scheduler {
  public:
    size_t instructions = 0, lane_instructions = 0;

    Scheduler(Module &module, const Launch &launch)
        : module(module), launch(launch), warps((volume(launch.block) + WARP_SIZE - 1) / WARP_SIZE) {
        static std::vector<Lanes> registers;
        size_t count = module.mentions.size();
        registers.resize(std::max(registers.size(), warps.size() * count));
        for (unsigned i = 0; i < warps.size(); i++) {
            unsigned lanes = std::min<size_t>(WARP_SIZE, volume(launch.block) - i * WARP_SIZE);
            warps[i] = {&module, &registers[i * count], i * WARP_SIZE, ALL_LANES >> (WARP_SIZE - lanes)};
            set_special_registers(warps[i]);
        }
    }

    void run_block(size_t number) {
        block = unflatten(number, launch.grid);
        times.block_start = times.now + 1;
        for (Warp &warp : warps) start(warp);
        do {
            times.last_barrier = ++times.now;
            for (Warp &warp : warps) run_to_barrier(warp);
        } while (pass_barrier());
    }

  private:
    Module &module;
    const Launch &launch;
    std::vector<Warp> warps;
    Triple block{};

    // In the order of SPECIAL_REGISTERS.
    void set_special_registers(Warp &warp) {
        for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
            Lanes *next = warp.registers;
            for (Triple triple : {unflatten(warp.first_thread + lane, launch.block), launch.block, block, launch.grid})
                for (unsigned value : {triple.x, triple.y, triple.z}) (*next++)[lane] = value;
            (*next)[lane] = lane;
        }
    }

    void start(Warp &warp) {
        Lanes *next = &warp.registers[FIRST_BLOCK_REGISTER];
        for (unsigned value : {block.x, block.y, block.z}) next++->fill(value);
        warp.alive = warp.present;
        warp.paths = {{launch.kernel->start, warp.present}};
        for (auto &copies : warp.copies) copies.clear();
    }

    // Whether these lanes have to wait for others before the instruction.
    bool must_wait(Warp &warp, const Instruction &instruction, Mask lanes) {
        Flow flow = instruction.opcode->flow;
        if (flow == Flow::whole_warp) return lanes != ALL_LANES;
        if (flow != Flow::masked) return flow == Flow::barrier;
        Mask awaited = 0;
        for (unsigned lane = 0; lane < WARP_SIZE; lane++)
            if (lanes >> lane & 1) awaited |= warp[instruction.operands.back()][lane];
        return awaited & warp.alive & ~lanes;
    }

    void run_to_barrier(Warp &warp) {
        auto can_run = [&](Path path) { return !must_wait(warp, module.code[path.place], path.lanes); };
        while (true) {
            auto found = std::find_if(warp.paths.begin(), warp.paths.end(), can_run);
            if (found == warp.paths.end()) break;
            Path path = *found;
            auto next = warp.paths.erase(found);
            run_path(warp, path, next == warp.paths.end() ? UINT32_MAX : next->place);
        }
        for (Path path : warp.paths) {
            const Instruction &instruction = module.code[path.place];
            if (instruction.opcode->flow == Flow::barrier) continue;
            warp.lane = std::countr_zero(path.lanes);
            throw located({CUDA_ERROR_LAUNCH_FAILED, "divergent warp: not all the lanes come"}, warp, instruction);
        }
    }

    // Until it branches, has to wait, or meets the next path at `meeting`.
    void run_path(Warp &warp, Path path, unsigned meeting) {
        for (; path.place != meeting; path.place++) {
            const Instruction &instruction = module.code[path.place];
            Flow flow = instruction.opcode->flow;
            if (flow > Flow::branch && must_wait(warp, instruction, path.lanes)) break;
            Mask active = instruction.guard ? path.lanes & warp.lanes_where(*instruction.guard) : path.lanes;
            instructions++;
            lane_instructions += std::popcount(path.lanes);
            if (!active) continue;
            execute(warp, instruction, active);
            if (flow == Flow::branch) return warp.send(path.lanes & ~active, path.place + 1);
        }
        warp.send(path.lanes, path.place);
    }

    void execute(Warp &warp, const Instruction &instruction, Mask lanes) {
        warp.active = lanes;
        warp.lane = std::countr_zero(lanes);
        try {
            instruction.opcode->run(warp, instruction);
        } catch (const Error &error) {
            throw located(error, warp, instruction);
        }
    }

    // Lets all threads go on, unless they have all returned. Recent GPUs forgive a thread that returns before a
    // barrier, but neither CUDA nor OpenCL promises to.
    bool pass_barrier() {
        auto waiting = std::find_if(warps.begin(), warps.end(), [](Warp &warp) { return warp.alive; });
        if (waiting == warps.end()) return false;
        Path first = waiting->paths[0];
        for (Warp &warp : warps) {
            Mask absent = warp.present;
            for (Path path : warp.paths)
                if (path.place == first.place) absent &= ~path.lanes;
            if (!absent) continue;
            std::string stops = describe_stop(*waiting, first.lanes) + ", but " + describe_stop(warp, absent);
            throw Error{CUDA_ERROR_LAUNCH_FAILED, "divergent barrier" + in_block() + ": " + stops};
        }
        for (Warp &warp : warps) execute(warp, module.code[warp.paths[0].place++], warp.present);
        return true;
    }

    // Messages

    std::string in_block() const { return " in " + launch.name + ", block " + to_string(block); }

    std::string thread_name(const Warp &warp, unsigned lane) const {
        return "thread " + to_string(unflatten(warp.first_thread + lane, launch.block));
    }

    std::string describe_stop(const Warp &warp, Mask lanes) const {
        unsigned lane = std::countr_zero(lanes);
        for (Path path : warp.paths)
            if (path.lanes >> lane & 1)
                return thread_name(warp, lane) + " waits at " + module.place_of(module.code[path.place]);
        return thread_name(warp, lane) + " has returned";
    }

    Error located(const Error &error, const Warp &warp, const Instruction &instruction) const {
        std::string place = instruction.opcode->text + " at " + module.place_of(instruction);
        return {error.code, error.detail + in_block() + ", " + thread_name(warp, warp.lane) + ", " + place};
    }
};

// Steps of this size visit every block once, and spread over the whole grid from the start.
size_t scattering_step(size_t blocks) {
    size_t step = blocks * 0.618;
    while (std::gcd(step, blocks) != 1) step++;
    return step;
}

}  // namespace

void run_kernel(Module &module, const Launch &launch) {
    for (size_t i = 0; const std::string &argument : launch.arguments)
        argument.copy(launch.kernel->parameters[i++]->region.begin, argument.size());
    if (module.dynamic_shared) module.dynamic_shared->region.size = launch.dynamic_shared_bytes;
    times.launch_start = times.now + 1;
    Scheduler scheduler(module, launch);
    size_t blocks = volume(launch.grid), done = 0;
    if (!instructions_to_count) {
        while (done < blocks) scheduler.run_block(done++);
        return;
    }
    for (size_t step = scattering_step(blocks); done < blocks && scheduler.instructions < instructions_to_count;)
        scheduler.run_block(++done * step % blocks);
    report_traffic(module, scheduler.instructions, scheduler.lane_instructions, double(blocks) / done);
}

}  // namespace stand_in
