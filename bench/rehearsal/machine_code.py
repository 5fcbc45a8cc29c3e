"""Finds the loops in a compiled kernel's machine code."""

import re
from typing import NamedTuple

from bench.rehearsal.compiler import TARGETS, Launch
from bench.rehearsal.miscompiles import disassemble


class Loop(NamedTuple):
    instructions: int
    barriers: int
    text: str  # one instruction a line


def loops(launch: Launch) -> list[Loop]:
    """The innermost ones, in their order. One of under 8 instructions only waits, and is part of its parent."""
    code, spans = disassemble(launch.cubin), {}
    last_exit = max(address for address, text in code if "EXIT" in text)  # what lies after it only waits and returns
    for address, text in code:
        if (jump := re.search(r"\bBRA\b.*0x(\w+)", text)) and (
            start := int(jump[1], 16)
        ) + 8 * 16 <= address < last_exit:
            spans[start] = address
    inner = [(start, end) for start, end in spans.items() if not any(start < a and b <= end for a, b in spans.items())]
    bodies = ([text for address, text in code if start <= address <= end] for start, end in sorted(inner))
    return [
        Loop(len(body), sum(bool(re.search(r"\bBAR\.", text)) for text in body), "\n".join(body)) for body in bodies
    ]


def waits_for_every_copy(loop: Loop, launch: Launch) -> bool:
    """Whether the loop leaves no load in flight while it computes, and no second program can hide that."""
    threads = int(re.findall(r"\.reqntid (\d+)", launch.ptx)[0])
    two_fit = 2 * threads * launch.registers <= 1 << 16 and 2 * launch.shared <= TARGETS[launch.target].shared_limit
    return re.findall(r"DEPBAR\.LE SB0, (\w+)", loop.text)[:1] == ["0x0"] and not two_fit
