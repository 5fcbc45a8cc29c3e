"""Checks that TRL's wrapper around a model's forward passes a generating call through unchanged.

TRL's trainers add a branch for their loss, which a keyword of their own selects. Their versions differ, so a name
proves nothing. A copy of the wrapper is run instead, with no globals, no builtins and none of its closure's values, on
arguments that raise when they are looked at. If it still forwards them and returns the result, it always does.
"""

from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn

from fastdecode.guard.origin import source_of, within

KEYWORDS = (
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "logits_to_keep"),
    *("cache", "past_key_values", "cache_params", "use_cache", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
)


class _Sealed:
    """A value that raises on any use other than being passed as an argument."""

    def _refuse(self, *_: object) -> NoReturn:
        raise LookupError("the wrapper looks at a value")

    __getattribute__ = __setattr__ = __bool__ = __eq__ = __hash__ = __repr__ = _refuse


class _Keyword(str):
    """A keyword that can't be looked up, so that what a wrapper does can't depend on which ones a call has."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if str.__eq__(self, other) is True:
            raise LookupError("the wrapper looks for a keyword")
        return False


def _holds_callable(cell: CellType) -> bool:
    try:
        return callable(cell.cell_contents)
    except ValueError:  # an empty cell
        return False


def _identities(args: tuple[object, ...], kwargs: dict[Any, object]) -> tuple[object, ...]:
    return [*map(id, args)], {id(name): id(value) for name, value in kwargs.items()}


def _dry_run(wrapper: FunctionType, args: tuple[object, ...]) -> CellType | None:
    """The cell of the one function that `wrapper` calls, if that gets these arguments and its result is returned."""
    kwargs: dict[str, object] = {_Keyword(name): _Sealed() for name in KEYWORDS}
    calls: list[tuple[CellType, tuple[object, ...]]] = []
    result = _Sealed()

    def record(cell: CellType, /, *passed: object, **named: object) -> object:
        calls.append((cell, _identities(passed, named)))
        return result

    def stand_in(cell: CellType) -> CellType:
        return CellType(partial(record, cell)) if _holds_callable(cell) else CellType()

    closure = tuple(map(stand_in, wrapper.__closure__ or ()))
    copy = FunctionType(wrapper.__code__, {"__builtins__": {}}, None, wrapper.__defaults__, closure)
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    try:
        returned = copy(_Sealed(), *args, **kwargs)
    except Exception:
        return None
    unchanged = returned is result and [seen for _, seen in calls] == [_identities(args, kwargs)]
    return calls[0][0] if unchanged else None


def passes_to(wrapper: Any) -> CellType | None:
    """If `wrapper` is TRL's and forwards our calls unchanged, the cell that holds the forward which gets them."""
    if not within(source_of(wrapper), "trl"):
        return None
    defaults = (*(wrapper.__defaults__ or ()), *(wrapper.__kwdefaults__ or {}).values())
    if not all(value is None or type(value) in (bool, int, float, str) for value in defaults):
        return None
    by_name, by_position = _dry_run(wrapper, ()), _dry_run(wrapper, (_Sealed(),))
    return by_name if by_name is by_position else None


def rebind(model: Any, forward: Any, old: Any, new: Any) -> None:
    """Make TRL's wrappers in `forward` call `model`'s method `new`, where they call its method `old`."""
    seen: set[int] = set()
    while forward is not None and id(forward) not in seen:
        seen.add(id(forward))
        function = getattr(forward, "__func__", forward)
        if (cell := passes_to(function)) is None:
            forward = getattr(function, "__wrapped__", None)
        elif (forward := cell.cell_contents) == MethodType(old, model):
            cell.cell_contents = MethodType(new, model)
            return
