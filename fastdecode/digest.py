"""A digest of every byte of some tensors, which detects the edits in place that torch's versions miss."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_CHUNK = 1 << 18  # words mixed at a time: the scratch memory is a few times 2 MB
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)  # multiplying by these loses no bit


@functools.cache
def _keys(device: torch.device) -> Tensor:
    """A random number for each place in a chunk, so that equal words in different places count differently."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(1 << 62), 1 << 62, (_CHUNK,), generator=generator, device="cpu").to(device)


def stored(tensor: Tensor) -> Iterator[Tensor]:
    """The dense tensors that hold the bytes of `tensor`: itself, or the parts of a quantised or sparse one."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from stored(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    else:
        yield tensor if tensor.layout == torch.strided else tensor.values()


def _pieces(tensor: Tensor, limit: int) -> Iterator[Tensor]:
    """Views of at most `limit` elements that cover `tensor`, cut by its shape alone."""
    if tensor.numel() <= limit:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0], limit)
    else:
        for part in tensor.split(max(1, limit // (tensor.numel() // len(tensor)))):
            yield from _pieces(part, limit)


def _words(piece: Tensor) -> Tensor:
    """The bits of `piece` as a new vector of int64."""
    flat = piece.resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(_WORDS[flat.itemsize] if flat.nbytes % 8 else torch.int64).to(torch.int64, copy=True)


def _sum(tensor: Tensor) -> Tensor:
    """Hash a tensor's bits. Each step is one-to-one, so changing a single word always changes the hash."""
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    if not tensor.numel():
        return total
    for piece in _pieces(tensor, _CHUNK * 8 // tensor.itemsize):
        for words in _words(piece).split(_CHUNK):
            words += _keys(tensor.device)[: len(words)]
            for odd in _ODD[:2]:
                words ^= (words >> 32).bitwise_and_(0xFFFFFFFF)  # a product only carries bits upwards
                words *= odd
            total = total * _ODD[2] + words.sum()
    return total


def digest(tensors: Sequence[Tensor]) -> Tensor:
    """Hash shapes and bits, but not strides, into an int64 vector on the CPU, to compare with `.equal`.

    The work is done on each tensor's own device, with one transfer for each device.
    """
    sums: dict[torch.device, list[Tensor]] = {}
    shapes: list[int] = []
    for tensor in tensors:
        for part in stored(tensor):
            shapes += (part.itemsize, part.dim(), *part.shape)
            if not part.is_meta:
                sums.setdefault(part.device, []).append(_sum(part.as_subclass(Tensor).detach()))
    sizes = torch.tensor(shapes, dtype=torch.int64, device="cpu")
    return torch.cat([sizes, *(torch.stack(each).cpu() for each in sums.values())])


def _as_words(tensor: Tensor) -> Tensor | None:
    """A matrix of int64 over the tensor's memory, if its layout allows one."""
    if tensor.dim() < 2 or not tensor.numel() or not tensor.is_contiguous() or tensor.is_meta:
        return None
    if (tensor.shape[-1] * tensor.itemsize) % 8 or (tensor.storage_offset() * tensor.itemsize) % 8:
        return None
    return tensor.view(-1).view(torch.int64).view(-1, tensor.shape[-1] * tensor.itemsize // 8)


def checksum(tensors: Sequence[Tensor]) -> Tensor:
    """A `digest` of the sums of each matrix's rows and columns of words, at the speed of two reads of the memory.

    An edit is detected unless it cancels in each row and each column that it touches, which takes at least four words.
    """
    sums: dict[torch.device, list[Tensor]] = {}
    others: list[Tensor] = []
    for tensor in tensors:
        for part in stored(tensor):
            part = part.as_subclass(Tensor).detach()
            words = _as_words(part[None] if part.dim() == 1 else part)
            if words is None:
                others.append(part)
            elif part.dim() == 1:
                sums.setdefault(part.device, []).append(words[0])
            else:
                sums.setdefault(part.device, []).extend((words.sum(0), words.sum(1)))
    return digest([*map(torch.cat, sums.values()), *others])
