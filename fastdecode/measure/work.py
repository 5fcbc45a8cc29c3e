"""The work that any implementation has to do: the bytes that it moves, and its arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fastdecode import families
from fastdecode.blocks.attention import Attention
from fastdecode.blocks.base import Mixer
from fastdecode.blocks.delta import DeltaNet
from fastdecode.blocks.latent import LatentAttention
from fastdecode.blocks.sparse_attention import SparseAttention
from fastdecode.blocks.traffic import Traffic
from fastdecode.hf.runtime import inner_model
from fastdecode.measure.bandwidth import state_bytes


@dataclass(frozen=True)
class Work:
    moved: float = 0.0  # bytes
    bf16_flops: float = 0.0  # operations, two for each multiply-add, that may run at the peak of bf16
    fp32_flops: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.moved + other.moved, self.bf16_flops + other.bf16_flops, self.fp32_flops + other.fp32_flops)

    @property
    def flops(self) -> float:
        return self.bf16_flops + self.fp32_flops


def arithmetic(flops: float, dtype: torch.dtype, device: torch.device) -> Work:
    """Products of operands in `dtype`. A CPU multiplies fp16 in fp32, and a GPU at the rate of bf16."""
    if dtype == torch.float32 or (dtype == torch.float16 and device.type == "cpu"):
        return Work(fp32_flops=flops)
    return Work(bf16_flops=flops)


def _attention_flops(mixer: Mixer, lengths: range) -> int:
    """The operations of attention for the tokens that bring a text to each of these lengths."""
    if isinstance(mixer, SparseAttention):
        return 4 * mixer.heads // mixer.kv_heads * sum(mixer.values_read(length)["keys"] for length in lengths)
    if isinstance(mixer, Attention):
        return 4 * mixer.heads * mixer.head_dim * sum(min(length, mixer.window or length) for length in lengths)
    if isinstance(mixer, LatentAttention):
        return 2 * (mixer.up.weight.outputs + mixer.heads * mixer.shared_dim) * sum(lengths)
    return 0


def _recurrence_flops(mixer: Mixer) -> int:
    """One token's operations on the state: an update and a read of each entry, and a second read in the delta rule."""
    state = mixer.states().get("ssm")
    return (6 if isinstance(mixer, DeltaNet) else 4) * math.prod(state.shape(1, 1)) if state else 0


class ModelWork:
    """The work of the calls to one model."""

    def __init__(self, model: Any) -> None:
        self._decoder = families.read(inner_model(model))
        self._weights = Traffic(self._decoder)
        self._mixers = [mixer for layer in self._decoder.layers for mixer in layer.mixers()]

    def _arithmetic(self, rows: int, cached: int, tokens: int, logits: int) -> Work:
        """Each row has `tokens` after the `cached` ones, and the head runs on `logits` of them."""
        decoder = self._decoder
        head = Traffic(decoder.head).products
        flops = 2 * ((self._weights.products - head) * tokens + head * logits)
        flops += sum(_attention_flops(mixer, range(cached + 1, cached + tokens + 1)) for mixer in self._mixers)
        recurrence = Work(fp32_flops=rows * tokens * sum(map(_recurrence_flops, self._mixers)))
        return arithmetic(rows * flops, decoder.dtype, decoder.device) + recurrence

    def forward(self, rows: int, tokens: int, cached: int = 0, logits: int = 1) -> Work:
        """One pass: a prefill, a decode step, or the check of a draft."""
        moved = self._weights.nbytes(rows * tokens) + rows * state_bytes(self._decoder, cached + tokens)
        return Work(moved) + self._arithmetic(rows, cached, tokens, logits)

    def requests(self, lengths: Sequence[tuple[int, int]], slots: int) -> Work:
        """Whole requests, each a prompt's length and its new tokens, in the fewest passes that `slots` rows allow."""
        passes = max(*(new for _, new in lengths), math.ceil(sum(new for _, new in lengths) / slots))
        work = Work(passes * self._weights.nbytes(min(slots, len(lengths))))
        for prompt, new in lengths:
            work += Work(new * state_bytes(self._decoder, prompt + new // 2))
            work += self._arithmetic(1, 0, prompt + new - 1, new)
        return work
