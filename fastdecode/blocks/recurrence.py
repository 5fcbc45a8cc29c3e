"""A recurrent layer that a user wrote in plain torch, as a function of one token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import Mixer, Pass, State
from fastdecode.blocks.projection import Norm
from fastdecode.cache.layout import Recurrent, Spec
from fastdecode.native.tape import in_python
from fastdecode.ops.checks import valid_tokens
from fastdecode.ops.slots import read_slots, tokens_to_run, write_slots


@dataclass(frozen=True)
class Recurrence(Mixer):
    norm: Norm | None
    module: torch.nn.Module  # module.step(x, state) -> (y, state)
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    def states(self) -> dict[str, Spec]:
        return {name: Recurrent(shape) for name, shape in self.shapes}

    def __call__(self, x: Tensor, residual: Tensor | None, state: State, context: Pass) -> Tensor:
        y = self.mix_and_keep_inputs(x if self.norm is None else self.norm(x, context), state, context)
        return y if residual is None else in_python(torch.add, [y, residual], y.shape)

    def mix(self, projected: Tensor, state: State, context: Pass) -> Tensor:
        return in_python(lambda x: self._scan(x, state, context), [projected], projected.shape)

    def _scan(self, x: Tensor, state: State, context: Pass) -> Tensor:
        current = {name: read_slots(state[name], context.slots) for name, _ in self.shapes}
        valid = self._tokens_to_run(x, state, context)
        results = []
        for token in range(x.shape[1]):
            copies = {name: tensor.clone() for name, tensor in current.items()}  # `step` may work in place
            y, new = self.module.step(x[:, token].to(context.model_dtype, copy=True), copies)  # type: ignore[operator]
            self._check({"y": y, **new}, {"y": x[:, token], **current})
            for name, old in current.items():
                current[name] = new[name].float().where(valid[:, token].view(-1, *[1] * (old.dim() - 1)), old)
            results.append(y.float())
        if context.commits:
            for name, tensor in current.items():
                write_slots(state[name], context.slots, tensor, changed=valid[:, 0])
        return torch.stack(results, dim=1).where(valid[:, :, None], 0)

    def _tokens_to_run(self, x: Tensor, state: State, context: Pass) -> Tensor:
        if self.shapes:  # every state has the same number of slots
            return tokens_to_run(x, state=state[self.shapes[0][0]], counts=context.counts, slots=context.slots)
        valid = valid_tokens(context.counts, x)
        return valid if context.slots is None else valid & (context.slots >= 0)[:, None]

    def _check(self, returned: State, like: State) -> None:
        actual, expected = ({name: tuple(tensor.shape) for name, tensor in each.items()} for each in (returned, like))
        if actual != expected:
            raise ValueError(f"fastdecode: {type(self.module).__name__}.step must return {expected}, got {actual}")
