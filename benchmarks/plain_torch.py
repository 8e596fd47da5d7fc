"""The ops as a PyTorch user would write them, with the arguments that the benchmarks pass."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from jaxops._core.samples import Sample


def takes(sample: Sample) -> bool:
    """Whether there is a function here for the sample's op, with all the arguments it passes."""
    function = globals().get(sample.op)
    return bool(function) and sample.arguments.keys() <= {*inspect.signature(function).parameters}


def add(a: Tensor, b: Tensor) -> Tensor:
    return a + b


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def layer_norm(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], scale, bias, 1e-6)


def linear(x: Tensor, weight: Tensor, bias: Any = None, norm: Any = None) -> Tensor:
    return functional.linear(x if norm is None else layer_norm(x, *norm), weight.T, bias)


def mlp(
    x: Tensor, weight1: Tensor, bias1: Any, weight2: Tensor, bias2: Any, norm: Any, residual: Tensor
) -> Tensor:
    return linear(functional.gelu(linear(x, weight1, bias1, norm)), weight2, bias2) + residual


def attention(q: Tensor, k: Tensor, v: Tensor, bias: Any = None, is_causal: bool = False) -> Tensor:
    heads = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(*heads, bias, is_causal=is_causal)
    return out.transpose(1, 2)


def window_partition(x: Tensor, window: int) -> Tensor:
    b, h, w, c = x.shape
    if h % window or w % window:
        x = functional.pad(x, (0, 0, 0, -w % window, 0, -h % window))
    x = x.unflatten(2, (-1, window)).unflatten(1, (-1, window))
    return x.transpose(2, 3).reshape(b, -1, window, window, c)


def window_unpartition(windows: Tensor, size: tuple[int, int]) -> Tensor:
    x = windows.unflatten(1, (-(-size[0] // windows.shape[2]), -1)).transpose(2, 3)
    return x.flatten(3, 4).flatten(1, 2)[:, : size[0], : size[1]].contiguous()


def window_attention(qkv: Tensor, window: int) -> Tensor:
    b, h, w, *packed = qkv.shape
    windows = window_partition(qkv.flatten(3), window).reshape(-1, window**2, *packed)
    out = attention(*windows.unbind(2)).reshape(b, -1, window, window, packed[1] * packed[2])
    return window_unpartition(out, (h, w)).unflatten(3, packed[1:])


def conv2d(
    x: Tensor, kernel: Tensor, bias: Any, stride: int = 1, padding: int = 0, groups: int = 1
) -> Tensor:
    x, kernel = x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1)
    return functional.conv2d(x, kernel, bias, stride, padding, groups=groups).permute(0, 2, 3, 1)


def patch_embed(pixels: Tensor, kernel: Tensor, bias: Any) -> Tensor:
    return conv2d(pixels, kernel, bias, stride=4, padding=3)


def max_pool2(x: Tensor) -> Tensor:
    return functional.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


def upsample_add(lateral: Tensor, coarse: Tensor) -> Tensor:
    cells = lateral.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    return (cells + coarse[:, :, None, :, None]).reshape(lateral.shape)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    return x * cos + turned * sin


def rope2d(x: Tensor, periods: Tensor, heads: int) -> Tensor:
    axes = [(2 * torch.arange(n, device=x.device) + 1) / n - 1 for n in x.shape[1:3]]
    turns = [c[..., None, None] / periods for c in torch.meshgrid(axes, indexing="ij")]
    angles = 2 * torch.pi * torch.cat(turns, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = x.unflatten(3, (heads, -1)).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).flatten(3)


def adaptive_avg_pool(x: Tensor, size: int) -> Tensor:
    return functional.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1)
