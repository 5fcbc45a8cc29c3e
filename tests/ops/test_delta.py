import pytest

from fastdecode.ops.delta import delta, reference
from tests.ops.backends import FLOAT32, assert_near, assert_padding_is_zero, each_dtype, exact, poison_padding

CASES = {  # tokens, key heads, heads of each, key_dim, value_dim, counts, commit
    "step": (1, 1, 2, 128, 32, [1, 0], True),
    "prompt": (5, 2, 1, 7, 19, [9, 2], True),
    "verify": (3, 1, 3, 20, 16, [2], False),
}


def make(backend, dtype, tokens, key_heads, group, key_dim, value_dim, counts):
    rows, heads, kind = (len(counts), tokens), key_heads * group, backend.activations(dtype)
    v = backend.sliced(*rows, heads, value_dim, dtype=kind)
    q, k, a, b = (backend.sliced(*rows, key_heads, size, dtype=kind) for size in (key_dim, key_dim, group, group))
    poison_padding(counts, v, q, k, a, b)
    return dict(
        v=v,
        state=backend.random(len(counts), heads, key_dim, value_dim),
        q=q,
        k=k,
        a=a,
        b=b,
        A_log=backend.random(heads, dtype=dtype) - 1,
        dt_bias=backend.random(heads, dtype=dtype),
        counts=backend.integers(counts),
        slots=None,
    )


def check(backend, dtype, tokens, key_heads, group, key_dim, value_dim, counts, commit):
    arguments = make(backend, dtype, tokens, key_heads, group, key_dim, value_dim, counts)
    wanted = exact(arguments)
    result = delta(**arguments, backend=backend.name, commit=commit)
    assert_near(result, reference(**wanted, commit=commit), arguments["v"].dtype)
    assert_padding_is_zero(result, counts)
    assert_near(arguments["state"], wanted["state"], FLOAT32)


@each_dtype
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(backend, case, dtype):
    check(backend, dtype, *CASES[case])
