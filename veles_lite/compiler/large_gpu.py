"""The GPU that the cost models plan for. Their choices decide the order of sums, so they never ask the real one."""

CORES, SCHEDULERS, WARP = 128, 4, 32
REGISTERS_PER_CORE = 65536
LATENCY_CYCLES, LAUNCH_CYCLES = 600, 4000
