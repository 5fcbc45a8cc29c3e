"""Every format, by name. A new one is a file like affine.py, added to the list here."""

from fastdecode.quantization import affine, fp4, grouped, plain, table
from fastdecode.quantization.weight import Format

FORMATS: dict[str, Format] = {
    each.name: each for module in (plain, affine, table, grouped, fp4) for each in module.FORMATS
}
