"""The errors that fastdecode raises: why the fast path may not serve a model or a call, and why a load failed."""

from pathlib import Path

CANT_SAMPLE = "fastdecode: can't sample, because the logits hold nan or inf, or rule out every token"


class Unsupported(ValueError):
    """The model is of a kind that fastdecode doesn't know. `patch` refuses it."""


class Obstacle(Exception):
    """Something about the model as it is now, or about this call, keeps it off the fast path. Stock code runs."""


class UnknownParameter(Obstacle):
    """The model holds a parameter that its family's reader didn't find."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, doesn't fit its model, or is in a format that fastdecode doesn't know."""

    def __init__(self, file: Path | str, problem: str) -> None:
        super().__init__(file, problem)

    def __str__(self) -> str:
        return f"fastdecode: can't load {self.args[0]}: {self.args[1]}"


class BadPart(ValueError):
    """One of a matrix's tensors is at fault. A converter knows it only by its last name, such as `weight_scale`."""

    def __init__(self, part: str, problem: str) -> None:
        super().__init__(part, problem)
        self.part, self.problem = part, problem

    def __str__(self) -> str:
        return f"{self.part} {self.problem}"
