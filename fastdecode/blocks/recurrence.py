"""A recurrent layer that a user wrote in plain torch, as a function of one token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fastdecode.blocks.base import LayerState, Mixer, Pass
from fastdecode.blocks.projection import Norm
from fastdecode.cache.layout import Recurrent, Spec
from fastdecode.native.tape import in_python


@dataclass(frozen=True)
class Recurrence(Mixer):
    norm: Norm | None
    module: torch.nn.Module  # module.step(x, state) -> (y, state)
    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    def states(self) -> dict[str, Spec]:
        return {name: Recurrent(shape) for name, shape in self.shapes}

    def __call__(self, x: Tensor, residual: Tensor | None, state: LayerState, now: Pass) -> Tensor:
        y = self.mix_or_try(x if self.norm is None else self.norm(x, now), state, now)
        return y if residual is None else in_python(torch.add, [y, residual], y.shape)

    def mix(self, projected: Tensor, state: LayerState, now: Pass) -> Tensor:
        return in_python(lambda x: self._scan(x, state, now), [projected], projected.shape)

    def _scan(self, x: Tensor, state: LayerState, now: Pass) -> Tensor:
        assert now.counts is not None
        current, results = {name: state[name] for name, _ in self.shapes}, []
        for token in range(x.shape[1]):
            copies = {name: tensor.clone() for name, tensor in current.items()}  # `step` may work in place
            y, new = self.module.step(x[:, token].to(now.model_dtype, copy=True), copies)  # type: ignore[operator]
            self._check({"y": y, **new}, {"y": x[:, token], **current})
            real = token < now.counts
            for name, old in current.items():
                current[name] = new[name].float().where(real.view(-1, *[1] * (old.dim() - 1)), old)
            results.append(y.float())
        if now.commits:
            for name, tensor in current.items():
                state[name].copy_(tensor)
        return torch.stack(results, dim=1)

    def _check(self, returned: LayerState, like: LayerState) -> None:
        actual, expected = ({name: tuple(tensor.shape) for name, tensor in each.items()} for each in (returned, like))
        if actual != expected:
            raise ValueError(f"fastdecode: {type(self.module).__name__}.step must return {expected}, got {actual}")
