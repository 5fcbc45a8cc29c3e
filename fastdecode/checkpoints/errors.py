"""What can be wrong with a checkpoint."""

from pathlib import Path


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
