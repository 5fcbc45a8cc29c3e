"""Every format, by name. A new one is a file like affine.py, added to the list here."""

from fastdecode.quantization import affine, plain, table
from fastdecode.quantization.weight import Format

FORMATS: dict[str, Format] = {each.name: each for module in (plain, affine, table) for each in module.FORMATS}
