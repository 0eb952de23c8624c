"""A kernel's text, rewritten so that its work-items run in the opposite order, or only a part of them does."""

import re

from veles_lite.devices.device import Backend
from veles_lite.kernels.pointers import COMMENT

_MIRRORED_OPENCL = """
static inline unsigned long _mirrored_group(int axis) { return get_num_groups(axis) - 1 - get_group_id(axis); }
static inline unsigned long _mirrored_member(int axis) { return get_local_size(axis) - 1 - get_local_id(axis); }
#undef get_group_id
#undef get_local_id
#undef get_global_id
#define get_group_id(axis) _mirrored_group(axis)
#define get_local_id(axis) _mirrored_member(axis)
#define get_global_id(axis) (get_group_id(axis) * get_local_size(axis) + get_local_id(axis))
"""
# Shuffles address a thread by its true lane, so only whole warps change places.
_MIRRORED_CUDA = """
static __device__ __forceinline__ uint3 _mirrored_block() {
  const uint3 block = {gridDim.x - 1 - blockIdx.x, 0, 0};
  return block;
}
static __device__ __forceinline__ uint3 _mirrored_thread() {
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const uint3 thread = {GROUP_SIZE % 32 ? threadIdx.x : GROUP_SIZE - 32 * (warp + 1) + lane, 0, 0};
  return thread;
}
#define blockIdx _mirrored_block()
#define threadIdx _mirrored_thread()
"""
_SKIP = " if (((GROUP_ID & _part[0]) | (LOCAL_ID & _part[1])) ? _part[2] : _part[3]) return;"
_PRELUDE = '#line 1 "prelude.'


def mirrored(source: str, backend: Backend) -> str:
    """The first work-item of the first group takes the last one's place, and so on."""
    return source.replace(_PRELUDE, (_MIRRORED_CUDA if backend == "cuda" else _MIRRORED_OPENCL) + _PRELUDE, 1)


def in_parts(source: str, name: str, count: int) -> str | None:
    """With four ints as one more argument than `count`, or None if a macro hides the kernel's head.

    They are a mask for GROUP_ID, one for LOCAL_ID, whether to skip the work-items that have a bit of the masks, and
    whether to skip the others.
    """
    blanked = COMMENT.sub(lambda comment: " " * len(comment[0]), source)
    heads = [*re.finditer(rf"\b(?:KERNEL|void)\s+{re.escape(name)}\s*\([^{{;]*(\))\s*\{{", blanked)]
    if not heads:
        return None
    for head in reversed(heads):
        close, body = head.start(1), head.end()
        source = f"{source[:close]}, IN(int) _part{source[close:body]}{_SKIP}{source[body:]}"
    arguments = ", ".join(f"_arguments[{index}]" for index in range(count + 1))
    return f"{source[: source.rindex('ENTRY(')]}ENTRY({name}, {count + 1}, ({arguments}))\n"


class Features:
    """How a kernel's work-items may cooperate, by the words in its files."""

    def __init__(self, source: str) -> None:
        files = re.split(r'^#line \d+ "(.*)"$', source, flags=re.MULTILINE)
        own = (text for file, text in zip(files[1::2], files[2::2], strict=True) if not file.startswith("prelude."))
        code = COMMENT.sub(" ", "\n".join([files[0], *own]))
        self.atomics = bool(re.search(r"\batom(ic)?[_A-Z]\w*\s*\(", code))
        self.barriers = bool(re.search(r"\b(BARRIER|barrier|__sync\w+|__shfl\w+|sub_group_\w+)\s*\(", code))
        self.local_memory = bool(re.search(r"\b(\w*LOCAL_ARRAY|local|__local|__shared__)\s+\w", code))
