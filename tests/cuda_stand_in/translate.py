"""Rewrites the things in preprocessed CUDA source that no macro can: kernels, shared arrays and PTX.

What it writes is defined in linkage.h and tensor_cores.h.
"""

import re

MAX_THREADS_PER_BLOCK = 1024

DIRECTIVE = re.compile(r"^#.*$", re.MULTILINE)
DEFINITION_HEAD = re.compile(r"(?:\A|(?<=[;{}]))[^;{}]*(?=\{)")
ALIGNMENT = r"(?:__align__|__attribute__|alignas)\s*\([^;{}\[]*\)"
SHARED_DECLARATION = re.compile(rf"\b(?:(?:static|volatile|{ALIGNMENT})\s*)*__shared__\b[^;]*;")
DYNAMIC_SHARED = re.compile(r"\bextern __shared__ [^;]* (\w+)\[\]; static_assert\((\d+) > 0[^;]*;")
ASSEMBLY = re.compile(r'\basm(?: volatile)?\(((?:"[^"]*"\s*)+)([^;]*);')
FRAGMENTS = "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
INSTRUCTIONS = {
    f"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {FRAGMENTS}": "mma<false>",
    f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {FRAGMENTS}": "mma<true>",
    "cvt.rna.tf32.f32 %0, %1;": "to_tf32",
    "cvt.rn.bf16x2.f32 %0, %1, %2;": "to_bf16x2",
    "cp.async.cg.shared.global [%0], [%1], 16, %2;": "copy_async",
    "": "keep",
    "cp.async.commit_group;": "commit_copies",
    "cp.async.wait_group %0;": "wait_for_copies",
    "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];": "load_matrices<false>",
    "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];": "load_matrices<true>",
}


def translate(source: str) -> str:
    """C++ for g++, with every line still at its own number."""
    source = ASSEMBLY.sub(_call_instruction, source)
    source = DYNAMIC_SHARED.sub(r"STAND_IN_DYNAMIC_SHARED(\1, \2)", source)
    return SHARED_DECLARATION.sub(_bind_shared_arrays, source) + "\n" + "".join(_export_kernels(source))


def _call_instruction(match: re.Match) -> str:
    function = INSTRUCTIONS["".join(re.findall(r'"([^"]*)"', match[1]))]
    operands = re.findall(r'"[+=]?[frln]"\((.+?)\)', match[2])
    return f"stand_in::{function}({', '.join(operands)});" + "\n" * match[0].count("\n")


def _bind_shared_arrays(match: re.Match) -> str:
    """Wraps the declaration in a struct, so that g++ works out each array's type and alignment."""
    members = re.sub(r"\b(static|__shared__)\b", "", match[0])
    declarators = re.sub(rf"\[[^\]]*\]|{ALIGNMENT}", " ", DIRECTIVE.sub("", members)).split(",")
    names = [re.findall(r"\w+", declarator)[-1] for declarator in declarators]
    struct = f"{names[0]}_declaration_"
    bindings = "".join(f" STAND_IN_SHARED({struct}, {name})" for name in names)
    return f"struct {struct} {{ {members} }};{bindings}"


def _export_kernels(source: str):
    for head in DEFINITION_HEAD.findall(DIRECTIVE.sub("", source)):
        if "__global__" in head:
            bounds, signature = _split_launch_bounds(head)
            name = re.search(r"\bvoid\s+(?:__global__\s+)?(\w+)\s*\(", signature)
            if not name:
                raise ValueError(f"Can't find the kernel's name in: {head.strip()}")
            yield f"STAND_IN_KERNEL({name[1]}, {bounds})\n"


def _split_launch_bounds(head: str) -> tuple[str, str]:
    """The arguments of __launch_bounds__, which may hold parentheses, and the head without it."""
    opening = re.search(r"__launch_bounds__\s*\(", head)
    if not opening:
        return str(MAX_THREADS_PER_BLOCK), head
    end, depth = opening.end(), 1
    while depth:
        depth += {"(": 1, ")": -1}.get(head[end], 0)
        end += 1
    return head[opening.end() : end - 1], head[: opening.start()] + head[end:]
