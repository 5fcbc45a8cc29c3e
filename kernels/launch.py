"""The one place from which kernels are launched, and their compilation ahead of the first launch."""

from collections.abc import Callable
from typing import Any


def launch(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`kernel[grid]`, with the options that every launch gets."""

    def run(*arguments: object, **options: object) -> None:
        kernel[grid](*arguments, **options, enable_fp_fusion=True)  # Triton 3.10 turns it off by default

    return run


def compile_ahead(function: Callable[[], object]) -> None:
    """Compile, in parallel, the kernels that `function` launches."""
