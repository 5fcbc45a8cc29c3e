"""Finds the patterns that an H100 has shown Triton 3.6 and its ptxas to compile into wrong results."""

import json
import re
from typing import Any

from tests.rehearsal.machine_code import disassemble


def _scattered_sums(ttgir: str) -> int:
    """Count the reductions and scans whose axis is spread over bits of the lane number that are not adjacent.

    Triton 3.6 shuffles as if they were, and so adds the wrong lanes. Only a reshape gives such a layout.
    """
    lanes = dict(re.findall(r"^(#\w+) = #ttg\.linear<.*lane = (\[.*?\]), warp", ttgir, re.MULTILINE))
    found = 0
    for axis, layout in re.findall(
        r'"tt\.(?:reduce|scan)".*?axis = (\d).*?\}\) : \(tensor<\w+, (.*?)>[,)]', ttgir, re.S
    ):
        if bases := lanes.get(re.findall(r"#\w+", layout)[-1]):
            axis = int(axis)
            for removed in re.findall(r"dim = (\d)", layout):  # a slice lacks an axis of its parent
                axis += axis >= int(removed)
            bits = "".join("1" if basis[axis] else "0" for basis in json.loads(bases))
            found += "0" in bits.strip("0")
    return found


def _negated_extremes(ptx: str) -> int:
    """Count the pairs of integer maxima, or of minima, that feed one another and have a negated operand.

    For sm_90, ptxas 12.8 joins such a pair into one instruction of three operands, and leaves the negation out.
    """
    negated = set(re.findall(r"\bneg\.s32\s+(%r\d+)", ptx))
    extremes = re.findall(r"\b(max|min)\.s32\s+(%r\d+), (\S+), (\S+);", ptx)
    operands = {(kind, result): set(pair) for kind, result, *pair in extremes}
    return sum(
        bool(negated & (pair | operands[kind, inner]))
        for (kind, _), pair in operands.items()
        for inner in pair
        if (kind, inner) in operands
    )


def _unwritten_registers(cubin: bytes) -> int:
    """Count the additions that read a uniform register which nothing before them names.

    ptxas 12.8 can drop the move that gives such a register the address of a tensor-core operand.
    """
    named, found = set(), 0
    for _, text in disassemble(cubin):
        registers = [int(number) for number in re.findall(r"\bUR(\d+)", text)]
        found += text.startswith("UIADD3 ") and not named.issuperset(registers[1:])
        named.update(registers)
        if registers and re.search(r"\.(64|128|WIDE)|CS2UR", text):
            named.update(range(registers[0], registers[0] + (4 if ".128" in text else 2)))
    return found


def miscompiles(compiled: Any) -> tuple[str, ...]:
    """The known miscompiles in a kernel. Each continues a sentence that begins with the kernel's name."""
    ptx = compiled.asm["ptx"]
    counts = {
        "sums over scattered lanes, which Triton gets wrong": _scattered_sums(compiled.asm["ttgir"]),
        "negates one of three integers that it compares, which ptxas gets wrong": _negated_extremes(ptx),
        "reads a register that ptxas never writes": "wgmma" in ptx and _unwritten_registers(compiled.asm["cubin"]),
    }
    return tuple(fault for fault, count in counts.items() if count)
