"""A row is one text, with its own state, sampling settings and end."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastdecode.engine.graphs.capture import RECORDING
from fastdecode.ops.pick import NO_TOKEN

UNKNOWN = -1  # in place of the id of a token that came as an embedding, or in a stock cache


@dataclass(frozen=True, eq=False)
class Sampling:
    """How `ops.pick` chooses a row's tokens. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    penalised: Sequence[int] = ()  # the penalty applies to these tokens, and to those that the row generates
    stops: tuple[int, ...] = ()
    min_new_tokens: int = 0
    seed: int = 0  # with a token's position it fixes the random number, so no neighbour or draft can change that
    logprobs: bool = False  # note each picked token's log-probability


def new_seeds(count: int, device: torch.device) -> list[int]:
    """From torch's generator, so that `torch.manual_seed` repeats them."""
    with RECORDING:
        return torch.randint(1 << 62, (count,), device=device).tolist()


@dataclass(eq=False)
class Row:
    slot: int
    tokens: list[int] = field(default_factory=list)
    fed: int = 0  # how many of the tokens are in the state. This is the host's only record of a length.
    shift: int = 0  # how far RoPE's positions are ahead of that, as after an image
    embeddings: Tensor | None = None  # (any, width), given in place of the last tokens until those are fed
    wanted: Tensor | None = None  # the positions whose logits the prefill should give, if not just the last
    hidden: Tensor | None = None  # (wanted, width): the last layer's output there, until the head has run
    columns: tuple[Tensor, Tensor] | None = None  # the padded ids and the mask that its unfed tokens came in
    reread: bool = False  # the text was read again from its start, for LongRoPE
    sampling: Sampling = field(default_factory=Sampling)
    dropout_seed: int = 0  # of 31 bits. With a token's position it fixes the masks of `ops.dropout`.
    start: int = 0  # where the prompt ends, and the generated tokens begin
    budget: int = 0  # how many more tokens it may generate
    logprobs: list[float] = field(default_factory=list)
    ends: Callable[[list[int]], bool] | None = None  # a further reason to end, given the generated tokens

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed

    @property
    def has_prompt(self) -> bool:
        """Whether it needs a prefill, or is in the middle of one."""
        plain = self.embeddings is None and self.wanted is None and self.hidden is None
        return not plain or self.unfed > (1 if self.fed else 0)

    def generate(self, sampling: Sampling, budget: int, ends: Callable[[list[int]], bool] | None = None) -> None:
        self.sampling, self.budget, self.ends, self.start = sampling, budget, ends, len(self.tokens)

    def append(self, token: int) -> None:
        """Add a token that the model picked."""
        self.tokens.append(token)
        stops = token in self.sampling.stops or token == NO_TOKEN
        self.budget = 0 if stops or (self.ends and self.ends(self.tokens[self.start :])) else self.budget - 1

    def drop_unfed(self) -> None:
        del self.tokens[self.fed :]
        self.embeddings = self.wanted = self.hidden = self.columns = self.ends = None
