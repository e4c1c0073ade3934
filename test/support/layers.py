"""Transformer layers as a model's author writes them, and their export by torch-mlir."""

from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class RmsNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


class LlamaLayer(nn.Module):
    """Writes its new keys and values at `positions` of the caches, and attends to the last `window` keys."""

    mutates = False  # As PyTorch runs it best. torch-mlir cannot export that.

    def __init__(self, width=64, heads=4, kv_heads=2, hidden=96, window=12):
        super().__init__()
        self.depth, self.window = width // heads, window
        self.before_attention, self.before_mlp = RmsNorm(width), RmsNorm(width)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, kv_heads * self.depth, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin, positions, keys, values):
        def heads(projection):
            return projection(normed).unflatten(-1, (-1, self.depth)).transpose(1, 2)

        def rotated(x):
            first, second = x[..., : self.depth // 2], x[..., self.depth // 2 :]
            return x * cos + torch.cat((-second, first), -1) * sin

        def updated(cache, new):
            if self.mutates:
                return cache.index_copy_(2, positions, new)
            return cache.scatter(2, positions[:, None].expand(new.shape), new)

        normed = self.before_attention(x)
        q = rotated(heads(self.q))
        keys, values = updated(keys, rotated(heads(self.k))), updated(values, heads(self.v))
        distance = positions[:, None] - torch.arange(keys.shape[2], device=x.device)
        mask = (distance >= 0) & (distance < self.window)
        attended = functional.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed)), keys, values

    def example(self, batch=2, rows=1, length=32, start=20):
        angles = torch.rand(rows, self.depth // 2).repeat(1, 2) * 6
        caches = torch.randn(2, batch, self.k.out_features // self.depth, length, self.depth)
        floats = torch.randn(batch, rows, self.q.in_features), angles.cos(), angles.sin(), *caches
        x, cos, sin, keys, values = (tensor.to(self.q.weight.dtype).clone() for tensor in floats)
        return x, cos, sin, torch.arange(start, start + rows), keys, values


class BertLayer(nn.Module):
    def __init__(self, width=64, heads=4, hidden=96):
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.after_attention, self.after_mlp = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, is_token):
        q, k, v = (own(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for own in (self.q, self.k, self.v))
        attended = functional.scaled_dot_product_attention(q, k, v, is_token[:, None, None])
        x = self.after_attention(x + self.o(attended.transpose(1, 2).flatten(2)))
        return self.after_mlp(x + self.down(functional.gelu(self.up(x))))

    def example(self, batch=2, rows=12):
        x = torch.randn(batch, rows, self.q.in_features).to(self.q.weight.dtype)
        return x, torch.arange(rows) < rows - 3 * torch.arange(batch)[:, None] % rows


@cache
def exported(name):
    """A layer in f16 with constant weights: its TOSA, inputs, and the results of eager PyTorch in f32."""
    from torch_mlir import fx

    torch.manual_seed(0)
    layer = (BertLayer if name == "bert" else LlamaLayer)().half().requires_grad_(False)
    inputs = layer.example(rows=8) if name == "prefill" else layer.example()
    text = str(fx.export_and_import(layer, *inputs, output_type="tosa"))
    wanted = layer.float()(*(x.float() if x.is_floating_point() else x for x in inputs))
    return text, [x.numpy() for x in inputs], [x.numpy() for x in ([wanted] if name == "bert" else wanted)]


def assert_close(found, wanted):
    for own, right in zip(found if isinstance(found, tuple | list) else [found], wanted, strict=True):
        np.testing.assert_allclose(own, right, rtol=0, atol=3e-3 * abs(right).max())
