"""What is timed. A function takes a namespace of ops, and then arrays of the shapes beside it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

Work: TypeAlias = dict[str, tuple[Callable, list[tuple[int, ...]]]]


def _op(name: str, **options: Any) -> Callable:
    return lambda ops, *arrays: getattr(ops, name)(*arrays, **options)


def _norm_linear(ops: Any, x: Any, weight: Any, bias: Any, scale: Any) -> Any:
    return ops.linear(x, weight, bias, norm=(scale, scale))


def _mlp(ops: Any, x: Any, up: Any, bias: Any, down: Any, scale: Any) -> Any:
    return ops.mlp(x, up, bias, down, scale, norm=(scale, scale), residual=x)


def _gradients(forward: Callable, ops: Any, *arrays: Any) -> Any:
    """The gradient of `value` comes last. Nothing needs the result, so it is not computed."""
    out, pull_back = jax.vjp(partial(forward, ops), *arrays)
    return pull_back(jnp.ones_like(out))[::-1]


def memory_bound(b: int) -> Work:
    """Each item of the first array has 2^20 elements."""
    square = (b, 64, 64, 256)
    return {
        "add": (_op("add"), [square] * 2),
        "layer_norm, 256 wide": (_op("layer_norm"), [square, (256,), (256,)]),
        "layer_norm, 4096 wide": (_op("layer_norm"), [(b, 256, 4096), (4096,), (4096,)]),
        "softmax, 256 wide": (_op("softmax"), [square]),
        "softmax, 4096 wide": (_op("softmax"), [(b, 256, 4096)]),
        "rope": (_op("rope"), [(b, 4096, 256), (4096, 256), (4096, 256)]),
        "rope2d": (lambda ops, x, f: ops.rope2d(x, 2 + f, heads=4), [square, (16,)]),
        "adaptive_avg_pool": (_op("adaptive_avg_pool", size=8), [square]),
        "max_pool2": (_op("max_pool2"), [square]),
        "upsample_add": (_op("upsample_add"), [square, (b, 32, 32, 256)]),
        "window_partition": (_op("window_partition", window=8), [square]),
        "window_unpartition": (_op("window_unpartition", size=(64, 64)), [(b, 64, 8, 8, 256)]),
    }


def products(b: int, side: int) -> Work:
    """Mostly SAM 2's, for `b` images whose finest map has that side."""
    fine, medium, coarse = ((b, n, n) for n in (side, side // 2, side // 4))
    tokens = (b, (side // 4) ** 2)

    def mlp(size: tuple[int, ...], c: int) -> tuple:
        return _mlp, [(*size, c), (c, 4 * c), (4 * c,), (4 * c, c), (c,)]

    return {
        "linear, norm, 96 to 288": (_norm_linear, [(*fine, 96), (96, 288), (288,), (96,)]),
        "linear, 192 to 192": (_op("linear"), [(*medium, 192), (192, 192)]),
        "linear, norm, 384 to 1152": (_norm_linear, [(*coarse, 384), (384, 1152), (1152,), (384,)]),
        "mlp, 96": mlp(fine, 96),
        "mlp, 192": mlp(medium, 192),
        "mlp, 384": mlp(coarse, 384),
        "attention, 4 heads of 96": (_op("attention"), [(*tokens, 4, 96)] * 3),
        "attention, 8 of 64, causal": (_op("attention", is_causal=True), [(*tokens, 8, 64)] * 3),
        "attention, 4 heads of 128": (_op("attention"), [(*tokens, 4, 128)] * 3),
        "attention, 1 head of 256": (_op("attention"), [(*tokens, 1, 256)] * 3),
        "attention, 8 queries": (_op("attention"), [(b, 8, 8, 16), *[(*tokens, 8, 16)] * 2]),
        "window_attention, 8": (_op("window_attention", window=8), [(*fine, 3, 1, 96)]),
        "window_attention, 4": (_op("window_attention", window=4), [(*medium, 3, 2, 96)]),
        "window_attention, 14": (_op("window_attention", window=14), [(*coarse, 3, 4, 96)]),
        "conv2d, 3x3, 64 to 256": (_op("conv2d", padding=1), [(*medium, 64), (3, 3, 64, 256)]),
        "conv2d, 7x7, depthwise": (
            _op("conv2d", padding=3, groups=256),
            [(*coarse, 256), (7, 7, 1, 256)],
        ),
        "patch_embed": (_op("patch_embed"), [(b, 4 * side, 4 * side, 3), (7, 7, 3, 96)]),
    }


def deformable(levels: tuple[tuple[int, int], ...], queries: int) -> Work:
    """A batch of four decoders, and one encoder. Locations lie anywhere."""
    pixels = sum(h * w for h, w in levels)

    def sample(gradients: bool, **options: Any) -> Callable:
        def forward(ops: Any, value: Any, locations: Any, weights: Any) -> Any:
            return ops.deformable_attention(value, levels, locations, weights, **options)

        return partial(_gradients, forward) if gradients else forward

    def fused(ops: Any, value: Any, points: Any, query: Any, *weights: Any) -> Any:
        names = zip(("offsets", "logits", "output"), weights, strict=True)
        layers = {name: (weight, None) for name, weight in names}
        return ops.fused_deformable_attention(
            query, value, points, levels, points_per_level=4, **layers
        )

    table: Work = {}
    for b, q in ((4, queries), (1, pixels)):
        value, points = (b, pixels, 8, 32), (b, q, 8, len(levels), 4)
        shapes, label = [value, (*points, 2), points], f"{b} x {q} queries"
        table[f"{label}, forward"] = sample(False), shapes
        table[f"{label}, backward"] = sample(True), shapes
        table[f"{label}, backward by atomics"] = sample(True, deterministic=False), shapes
        layers = [(256, n) for n in (64 * len(levels), 32 * len(levels), 256)]
        table[f"{label}, fused"] = fused, [value, (b, q, 1, 2), (b, q, 256), *layers]
    return table
