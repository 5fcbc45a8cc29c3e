"""Excerpts of the code that gave wrong results on an H100, each beside a harmless variant."""

import pytest

pytest.importorskip("triton")
from tests.rehearsal import miscompiles

SUM = """
#linear = #ttg.linear<{{register = [[0, 0, 1], [0, 1, 0]], lane = {}, warp = [], block = []}}>
%y = "tt.reduce"(%x) <{{axis = 1 : i32}}> ({{
}}) : (tensor<4x32xf32, #ttg.slice<{{dim = 2, parent = #linear}}>>) -> tensor<4xf32>
"""


def test_a_sum_over_scattered_lanes():
    assert miscompiles._scattered_sums(SUM.format([[0, 2, 0], [0, 4, 0], [1, 0, 0], [2, 0, 0], [0, 8, 0]])) == 1
    assert miscompiles._scattered_sums(SUM.format([[1, 0, 0], [0, 2, 0], [0, 4, 0], [0, 8, 0], [2, 0, 0]])) == 0


def test_a_register_that_is_never_written(monkeypatch):
    code = [(16, "UIADD3 UR46, UP0, UR46, 0x40, URZ")]
    monkeypatch.setattr(miscompiles, "disassemble", lambda cubin: code)
    assert miscompiles._unwritten_registers(b"") == 1
    code.insert(0, (0, "R2UR UR46, R7"))
    assert miscompiles._unwritten_registers(b"") == 0
