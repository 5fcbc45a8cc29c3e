"""Finds the loops in a compiled kernel's machine code."""

import functools
import re
import subprocess
import tempfile
from typing import TYPE_CHECKING, NamedTuple

import triton

if TYPE_CHECKING:
    from tests.rehearsal.compiler import Launch

_SHARED_BYTES = 227 << 10  # of an H100's multiprocessor


class Loop(NamedTuple):
    instructions: int
    barriers: int
    text: str  # one instruction a line


@functools.cache
def disassemble(cubin: bytes) -> list[tuple[int, str]]:
    """Each instruction's address and text."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
        listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    labels = {name: at for name, at in re.findall(r"^(\.L_\w+):\n(?:\.L_\w+:\n)*\s*/\*(\w+)\*/", listing, re.MULTILINE)}
    found = re.findall(r"^\s*/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", listing, re.MULTILINE)
    return [
        (int(address, 16), re.sub(r"`\((\.L_\w+)\)", lambda label: "0x" + labels.get(label[1], "ffffffff"), text))
        for address, text in found
    ]


def loops(launch: "Launch") -> list[Loop]:
    """The innermost loops, in order. One of under 8 instructions only waits, and counts as part of its parent."""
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


def waits_for_every_copy(loop: Loop, launch: "Launch") -> bool:
    """Whether the loop leaves no load in flight while it computes, and no second program can hide that."""
    threads = int(re.findall(r"\.reqntid (\d+)", launch.ptx)[0])
    two_fit = 2 * threads * launch.registers <= 1 << 16 and 2 * launch.shared <= _SHARED_BYTES
    return re.findall(r"DEPBAR\.LE SB0, (\w+)", loop.text)[:1] == ["0x0"] and not two_fit
