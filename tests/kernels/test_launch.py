import ast
import re
from pathlib import Path
from unittest import mock

import pytest

from fastdecode.kernels import launch
from tests.kernels.process import findings_of


@pytest.fixture(scope="module")
def findings():
    return findings_of("tests.kernels.compile_ahead")


def test_distinct_kernels_are_prepared_at_once_on_the_callers_device(findings):
    """Each compilation, and each build of a launcher, waits at a barrier for the other."""
    ahead, launches, again = findings["in_parallel"]
    assert ahead == {"compiled": [1, 2], "built": [1, 2], "loaded on": [1, 1]}
    assert launches == {"launched": [1, 2]}
    assert again == {}


def test_a_kernel_that_fails_raises_at_its_launch_and_spoils_no_other(findings):
    ahead, error, launches = findings["failing_kernel"]
    assert ahead == {"compiled": [3, 4], "built": [4], "loaded on": [1]}
    assert error.startswith("CompilationError") and "power of 2" in error
    assert launches == {"launched": [4], "compiled": [3]}


def test_launches_run_again_after_the_function_raises(findings):
    error, ahead, launches = findings["failing_function"]
    assert error.startswith("ZeroDivisionError")
    assert ahead == {}
    assert launches["launched"] == [8]


def test_another_threads_launches_run_and_their_kernels_stay_loaded(findings):
    while_collecting, while_compiling = findings["other_thread"]
    assert while_collecting == {"launched": [1]}
    assert while_compiling == {"compiled": [16, 16], "built": [16, 16], "loaded on": [1, 1], "launched": [16]}


def test_ctrl_c_drops_the_compilations_that_have_not_begun(findings):
    error, ahead, launches = findings["interrupted"]
    assert error.startswith("KeyboardInterrupt")
    assert ahead["compiled"] == [32]
    assert (launches["compiled"], launches["launched"]) == ([64], [32, 64])


def test_neither_tensors_nor_threads_pile_up(findings):
    assert findings["memory"] == [{"alive": [1]}, 0]
    assert not [name for name in findings["threads"] if name.startswith("fastdecode")]


def test_kernels_compile_after_the_main_thread_has_returned(findings):
    assert findings["after_main"] == {"compiled": [128], "built": [128], "loaded on": [1]}


def test_the_interpreter_has_nothing_to_compile(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    function = mock.Mock()
    launch.compile_ahead(function)
    function.assert_not_called()


def test_a_launch_fuses_multiply_adds():
    kernel = mock.MagicMock()
    launch.launch(kernel, (2, 3))("x", num_warps=2)
    kernel[2, 3].assert_called_once_with("x", num_warps=2, enable_fp_fusion=True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"arch": 120}, True),
        ({"arch": 89}, False),
        ({"backend": "hip", "arch": "gfx942"}, False),
        ({"interpret": "1"}, False),
        ({"switch": "0"}, False),
        ({"parameters": ["x"]}, False),
    ],
    ids=str,
)
def test_a_launch_is_dependent_where_the_card_and_the_kernel_allow_it_and_never_in_a_plain_block(
    changes, expected, monkeypatch
):
    case = {"backend": "cuda", "arch": 90, "interpret": "0", "switch": "", "parameters": ["x", "DEPENDENT"]} | changes
    monkeypatch.setenv("TRITON_INTERPRET", case["interpret"])
    monkeypatch.setenv(launch.SWITCH, case["switch"])
    monkeypatch.setattr(launch, "driver", mock.Mock(**{"active.get_current_target.return_value": mock.Mock(**case)}))
    kernel = mock.MagicMock(arg_names=case["parameters"])
    with launch.plain():
        launch.launch(kernel, (1,))()
    for _ in range(2):
        launch.launch(kernel, (1,))()
    inside, _, outside = (call.kwargs for call in kernel[1].call_args_list)
    assert launch.driver.active.get_current_target.call_count <= 1
    assert inside == {"enable_fp_fusion": True}
    assert outside == inside | ({"DEPENDENT": True, "launch_pdl": True} if expected else {})


def hasty(sources):
    """The kernels that declare DEPENDENT, and touch memory, return or loop before a wait that every program reaches.

    The one exception is `if PRELOAD`, which loads weights.
    """
    harmless = re.compile(r"prefetch_\w+|locate|pick|tl\.(program_id|arange|where|minimum|static_assert)|.*\.to")
    found = []
    for node in (node for source in sources for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)):
        if "DEPENDENT" not in [each.arg for each in node.args.args] or node.name == "wait_for_inputs":
            continue
        waits = [at for at, line in enumerate(node.body) if ast.unparse(line).startswith("wait_for_inputs(DEPENDENT")]
        before = [
            line for line in node.body[: min(waits, default=0)] if not ast.unparse(line).startswith("if PRELOAD:")
        ]
        parts = [part for line in before for part in ast.walk(line)]
        calls = [ast.unparse(part.func) for part in parts if isinstance(part, ast.Call)]
        leaves = any(isinstance(part, ast.Return | ast.For | ast.While) for part in parts)
        if len(waits) != 1 or leaves or not all(map(harmless.fullmatch, calls)):
            found.append(node.name)
    return found


def test_every_kernel_that_declares_dependent_launch_waits_first():
    sources = [path.read_text() for path in Path(launch.__file__).parent.glob("*.py")]
    planted = "def late(x, DEPENDENT):\n  y = tl.load(x)\n  wait_for_inputs(DEPENDENT)\n  tl.store(x, y)"
    assert hasty([*sources, planted]) == ["late"]


def bypasses(sources):
    """Where a Triton function is subscripted or run by its own methods, or any subscript is called."""
    nodes = [(name, node) for name, source in sources.items() for node in ast.walk(ast.parse(source))]
    functions = [node for _, node in nodes if isinstance(node, ast.FunctionDef)]
    kernels = {node.name for node in functions if any("triton." in ast.unparse(d) for d in node.decorator_list)}

    def bypass(node):
        if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in ("run", "warmup")):
            return ast.unparse(node.value).split(".")[-1] in kernels
        return isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)

    return sorted({f"{name}:{node.lineno}" for name, node in nodes if bypass(node)})


def test_every_kernel_is_launched_through_launch():
    files = [path for path in Path(launch.__file__).parent.glob("*.py") if path.name != "launch.py"]
    sources = {path.name: path.read_text() for path in files}
    assert bypasses(sources) == []
    planted = "run = linear_fused[grid]\nmatmul.matmul_tiles.run(x, grid=grid)\nchosen[grid](x)"
    assert bypasses(sources | {"planted": planted}) == ["planted:1", "planted:2", "planted:3"]
