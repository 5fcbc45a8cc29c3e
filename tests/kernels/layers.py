"""The kernel calls of each kind of layer, in the published shapes, on meta tensors."""

import json
import math
from importlib import resources

import torch

from fastdecode.kernels.attention import attention
from fastdecode.kernels.conv import conv
from fastdecode.kernels.linear import linear
from fastdecode.kernels.ssm import ssm

SHAPES = json.loads(resources.files("fastdecode.measure").joinpath("shapes.json").read_text())


class Layers:
    def __init__(self, model, batch, tokens, dtype=torch.bfloat16, capacity=4096):
        self.config = SHAPES[model]
        self.family = self.config["model_type"]
        self.dtype = dtype
        self.capacity = capacity
        self.rows = (batch, tokens)
        self.x = self.empty(batch, tokens, self.config["hidden_size"])
        self.counts = self.empty(batch, dtype=torch.int32)

    def empty(self, *shape, dtype=None):
        return torch.empty(shape, dtype=dtype or self.dtype, device="meta")

    def project(self, x, sizes, groups=0, activation="none", gated=False, residual=None, dtype=None):
        width = x.shape[2]
        center = groups > 0 and self.family == "falcon"
        norm = (self.empty(width) if groups else None, self.empty(width) if center else None, 1e-5, groups or 1, center)
        weights = [self.empty(size, width) for size in sizes]
        return linear(x, weights, [], *norm, activation, gated, residual, dtype or self.dtype)

    def attention(self):
        config, (batch, _) = self.config, self.rows
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim", config["hidden_size"] // heads)
        if self.family == "falcon":
            kv_heads = config["num_kv_heads"] if config["new_decoder_architecture"] else 1
        else:
            kv_heads = config["num_key_value_heads"]
        sizes = [heads * head_dim, kv_heads * head_dim, kv_heads * head_dim]
        projected = self.project(self.x, [sum(sizes)] if self.family == "falcon" else sizes, groups=1)
        q, k, v = (part.unflatten(2, (kv_heads, -1)) for part in projected.split(sizes, 2))
        cache = [self.empty(batch, kv_heads, self.capacity, head_dim) for _ in range(2)]
        rotation = self.empty(*self.rows, 2, head_dim // 2, dtype=torch.float32)
        rest = (self.counts, self.counts, None if self.family == "nemotron_h" else rotation, None, 0.1, 0)
        mixed = attention(q.unflatten(3, (-1, head_dim)), k, v, *cache, *rest)
        self.project(mixed.flatten(2), [self.x.shape[2]], residual=self.x)

    def mlp(self):
        inner = self.config.get("intermediate_size", 4 * self.x.shape[2])
        activation = {"falcon": "gelu", "nemotron_h": "relu2"}.get(self.family, "silu")
        gated = activation == "silu"
        hidden = self.project(self.x, [inner] * (1 + gated), 1, activation, gated)
        self.project(hidden, [self.x.shape[2]], residual=self.x)

    def mamba2(self):
        names = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "n_groups", "conv_kernel")
        heads, head_dim, size, groups, taps = (self.config[name] for name in names)
        batch, inner = self.rows[0], heads * head_dim
        channels = inner + 2 * groups * size
        z, mixed, dt = self.project(self.x, [inner + channels + heads], 1).split([inner, channels, heads], 2)
        history = self.empty(batch, taps, channels, dtype=torch.float32)
        mixed = conv(mixed, history, self.empty(channels, taps), self.empty(channels), self.counts, True)
        x, B, C = mixed.split([inner, groups * size, groups * size], 2)
        x, z = (tensor.unflatten(2, (heads, head_dim)) for tensor in (x, z))
        B, C = (tensor.unflatten(2, (groups, size)) for tensor in (B, C))
        state = self.empty(batch, heads, head_dim, size, dtype=torch.float32)
        each = self.empty(heads, 1)
        y = ssm(
            x, state, dt[..., None], each[..., None], B, C, each, z, each, self.counts, None, True, True, 0, math.inf
        )
        self.project(y.flatten(2), [self.x.shape[2]], groups, residual=self.x)

    def head(self):
        last = self.empty(self.rows[0], 1, self.x.shape[2])
        self.project(last, [self.config["vocab_size"]], 1, dtype=torch.float32)

    def all(self):
        self.attention()
        self.mlp()
        if self.family == "nemotron_h":
            self.mamba2()
        self.head()
