"""Writes tiny checkpoints in each quantised format, with random codes, beside the plain model that they stand for."""

import json
import re
from functools import partial

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.models import build

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 32


def words(fields, bits, dtype=torch.int32):
    """Packs the last axis, lowest bits first."""
    each = 8 * dtype.itemsize // bits
    fields = F.pad(fields.long(), (0, -fields.shape[-1] % each)).unflatten(-1, (-1, each))
    return (fields << torch.arange(each) * bits).sum(-1).to(dtype)


def _tiles(shape, rows, columns):
    """The shape of the scales, and the index that spreads them over a matrix."""
    down, across = (torch.arange(size) // (step or size) for size, step in zip(shape, (rows, columns), strict=True))
    return (int(down[-1]) + 1, int(across[-1]) + 1), (down[:, None], across)


def _scales(size, typical, dtype):
    return ((0.5 + torch.rand(size)) * typical).to(dtype)


def _integers(shape, bits, columns, symmetric, shuffled, dtype, least_zero=0):
    size, (down, groups) = _tiles(shape, 1, columns)
    groups = groups[torch.randperm(len(groups))] if shuffled else groups
    codes, scales = torch.randint(2**bits, shape), _scales(size, 2 / 2**bits * shape[1] ** -0.5, dtype)
    zeros = torch.full(size, 2 ** (bits - 1)) if symmetric else torch.randint(least_zero, 2**bits, size)
    return codes, scales, zeros, groups.int(), (codes - zeros[down, groups]) * scales.float()[down, groups]


def gptq(shape, bits=4, columns=GROUP, shuffled=False, less=1):
    codes, scales, zeros, groups, values = _integers(shape, bits, columns, False, shuffled, torch.float16, less)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits), "scales": scales.T}
    return parts | {"g_idx": groups}, values


def awq(shape):
    codes, scales, zeros, _, values = _integers(shape, 4, GROUP, False, False, torch.float16)

    def interleaved(fields):
        fields = F.pad(fields.T, (0, -shape[0] % 8)).unflatten(1, (-1, 8))
        return words(fields[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, values


def packed(shape, bits=4, columns=GROUP, zero_points=None, shuffled=False):
    codes, scales, zeros, groups, values = _integers(shape, bits, columns, not zero_points, shuffled, torch.bfloat16)
    parts = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
    if zero_points:
        signed = (zeros - 2 ** (bits - 1)).to(torch.int8)
        parts["weight_zero_point"] = words(zeros.T, bits).T if zero_points == "packed" else signed
    return parts | ({"weight_g_idx": groups} if shuffled else {}), values


def w8a8(shape):
    codes, scales, _, _, values = _integers(shape, 8, 0, True, False, torch.bfloat16)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}, values


def fp8(shape, rows, columns, name="weight_scale", form=lambda scales: scales):
    size, spread = _tiles(shape, rows, columns)
    codes, scales = (torch.randn(shape) * 50).to(E4M3), _scales(size, shape[1] ** -0.5 / 50, torch.float32)
    return {"weight": codes, name: form(scales)}, codes.float() * scales[spread]


def nvfp4(shape, modelopt):
    size, spread = _tiles(shape, 1, 16)
    codes, scales = torch.randint(16, shape), _scales(size, 100, E4M3)
    outer = _scales((), shape[1] ** -0.5 / 300, torch.float32)
    stored, values = words(codes, 4, torch.uint8), E2M1[codes] * scales.float()[spread] * outer
    if modelopt:
        return {"weight": stored, "weight_scale": scales, "weight_scale_2": outer, "input_scale": outer * 2}, values
    return {"weight_packed": stored, "weight_scale": scales, "weight_global_scale": 1 / outer[None]}, values


def mxfp4(shape):
    size, spread = _tiles(shape, 1, 32)
    codes, exponents = torch.randint(16, shape), torch.randint(121, 124, size)
    parts = {"weight_packed": words(codes, 4, torch.uint8), "weight_scale": exponents.to(torch.uint8)}
    return parts, E2M1[codes] * 2.0 ** (exponents - 127)[spread]


def compressed(form, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "int"} | weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def _modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **more}


def _mixed(shape):
    return nvfp4(shape, modelopt=True) if sum(shape) % 4 else fp8(shape, 0, 0, form=torch.squeeze)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
_W4 = partial(compressed, "pack-quantized", num_bits=4, strategy="group", group_size=GROUP)
_FP4 = partial(compressed, num_bits=4, type="float")
_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
# Each format's settings, and the writer of one matrix, which returns its tensors and its values.
FORMATS = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}, awq),
    "gptq": (_GPTQ, gptq),
    "gptq-act-order": (_GPTQ | {"desc_act": True}, partial(gptq, shuffled=True)),
    "gptq-8-act-order": (_GPTQ | {"bits": 8, "desc_act": True}, partial(gptq, bits=8, shuffled=True)),
    "gptq-v2-row": (_GPTQ | {"group_size": -1, "checkpoint_format": "gptq_v2"}, partial(gptq, columns=0, less=0)),
    "ct-w4": (_W4(), packed),
    "ct-w4-zeros": (_W4(symmetric=False), partial(packed, zero_points="packed")),
    "ct-w4-signed-zeros": (_W4(symmetric=False), partial(packed, zero_points="signed")),
    "ct-w4-act-order": (_W4(actorder="group"), partial(packed, shuffled=True)),
    "ct-w8": (compressed("pack-quantized", strategy="channel"), partial(packed, bits=8, columns=0)),
    "ct-w8a8": (compressed("int-quantized", strategy="channel"), w8a8),
    "ct-fp8": (compressed("float-quantized", type="float", strategy="channel"), partial(fp8, rows=1, columns=0)),
    "ct-nvfp4": (_FP4("nvfp4-pack-quantized", group_size=16), partial(nvfp4, modelopt=False)),
    "ct-mxfp4": (_FP4("mxfp4-pack-quantized", group_size=32), mxfp4),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [8, GROUP]},
        partial(fp8, rows=8, columns=GROUP, name="weight_scale_inv"),
    ),
    "modelopt-fp8": (_modelopt("FP8"), partial(fp8, rows=0, columns=0, form=torch.squeeze)),
    "modelopt-fp8-block": (
        _modelopt("FP8_PB_WO"),
        partial(fp8, rows=128, columns=128, form=lambda scales: scales[:, None, :, None]),
    ),
    "modelopt-nvfp4": (_modelopt("NVFP4"), partial(nvfp4, modelopt=True)),
    "modelopt-mixed": (_modelopt("MIXED_PRECISION", quantized_layers=_LAYERS), _mixed),
}
_PROJECTIONS = r"(proj|_linear|proj_\w+|dense\w*|query_key_value|\.w\d)\.weight$"


def _matrix_or_stack(writer, shape):
    if len(shape) == 2:
        return writer(tuple(shape))
    parts, values = zip(*(writer(tuple(shape[1:])) for _ in range(shape[0])), strict=True)
    return {name: torch.stack([each[name] for each in parts]) for name in parts[0]}, torch.stack(values)


def save(folder, tensors, shards=1):
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    (folder / "model.safetensors").unlink(missing_ok=True)
    if shards == 1:
        return save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    homes = {key: f"model-{number % shards}.safetensors" for number, key in enumerate(sorted(tensors))}
    for shard in set(homes.values()):
        save_file({key: tensors[key] for key in homes if homes[key] == shard}, folder / shard, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def tensors_in(folder):
    return {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write(folder, family, kind, shards=1, quantised=_PROJECTIONS, **overrides):
    """Fills `folder` with the checkpoint, and returns its twin, a stock model with the same values in fp32."""
    torch.manual_seed(0)
    settings, writer = FORMATS[kind]
    build(family, **overrides).save_pretrained(folder)
    plain, stored = tensors_in(folder), {}
    for key, tensor in plain.items():
        if re.search(quantised, key):
            parts, plain[key] = _matrix_or_stack(writer, tensor.shape)
            stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
        else:
            stored[key] = tensor
    save(folder, plain)
    twin = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    save(folder, stored, shards)
    configure(folder, quantization_config=settings)
    return twin
