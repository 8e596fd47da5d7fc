"""Each kernel beside its jitted reference, and `linear` beside PyTorch, in f32.

Run `python -m benchmarks.ops [WORD]`; with a word, only the rows whose label holds it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.timing import describe_machine, print_header, print_row, race
from jaxops import default_implementation, ops

_rng = np.random.default_rng(0)


def normal(*shape: int) -> jax.Array:
    return jax.device_put(_rng.standard_normal(shape, "float32") / 8)


def norm_linear(x: Any, weight: Any, bias: Any, scale: Any) -> Any:
    return ops.linear(x, weight, bias, norm=(scale, scale))


def chained_linear(x: Any, weight: Any) -> Any:
    """Alone, so small a product would be timed as mostly the dispatch of its program."""
    for _ in range(20):
        x = ops.linear(x, weight)
    return x


def block_mlp(x: Any, up: Any, bias: Any, down: Any, scale: Any) -> Any:
    return ops.mlp(x, up, bias, down, scale, norm=(scale, scale), residual=x)


def linear_gradients(x: Any, weight: Any, cotangent: Any) -> Any:
    return jax.vjp(ops.linear, x, weight)[1](cotangent)


def biased_attention(q: Any, bias: Any) -> Any:
    return ops.attention(q, q, q, bias=bias)


def normed_conv(x: Any, kernel: Any, scale: Any) -> Any:
    fused = {"norm": (scale, scale), "norm_groups": 8, "pre_activation": "silu"}
    return ops.conv2d(x, kernel, padding=1, padding_mode="reflect", **fused)


def mlp_shapes(rows: int, width: int) -> list[tuple[int, ...]]:
    return [(rows, width), (width, 4 * width), (4 * width,), (4 * width, width), (width,)]


# Label, function and the shapes of its arguments. Most are those of SAM 2.
WORK: list[tuple[str, Callable, list[tuple[int, ...]]]] = [
    ("linear 4096x384x1536", ops.linear, [(4096, 384), (384, 1536)]),
    ("linear, norm, 65536x96x288", norm_linear, [(65536, 96), (96, 288), (288,), (96,)]),
    ("linear 8x256x256, 20 in a row", chained_linear, [(8, 256), (256, 256)]),
    ("linear 8x2048x2048", ops.linear, [(8, 2048), (2048, 2048)]),
    ("linear 1x4096x4096", ops.linear, [(1, 4096), (4096, 4096)]),
    ("linear 65536x32x4", ops.linear, [(65536, 32), (32, 4)]),
    ("linear backward 4096x384x1536", linear_gradients, [(4096, 384), (384, 1536), (4096, 1536)]),
    ("mlp 65536x96", block_mlp, mlp_shapes(65536, 96)),
    ("mlp 4096x384", block_mlp, mlp_shapes(4096, 384)),
    ("mlp 8x512", block_mlp, mlp_shapes(8, 512)),
    ("attention 4096x4096, 4 heads of 96", ops.attention, [(4096, 4, 96)] * 3),
    ("attention 8x4096, 8 heads of 16", ops.attention, [(8, 8, 16)] + [(4096, 8, 16)] * 2),
    ("attention 4096x8, 8 heads of 16", ops.attention, [(4096, 8, 16)] + [(8, 8, 16)] * 2),
    ("attention, bias, 64 of 49x49", biased_attention, [(64, 49, 3, 32), (3, 49, 49)]),
    ("window_attention 64x64, 14", partial(ops.window_attention, window=14), [(64, 64, 3, 4, 96)]),
    (
        "window_attention 256x256, 8, pooled",
        partial(ops.window_attention, window=8, pool_queries=True),
        [(256, 256, 3, 2, 96)],
    ),
    (
        "conv2d 3x3, 128x128x64 to 256, stride 2",
        partial(ops.conv2d, stride=2, padding=1),
        [(128, 128, 64), (3, 3, 64, 256)],
    ),
    (
        "conv2d 3x3, 1024x1024x1 to 4, stride 2",
        partial(ops.conv2d, stride=2, padding=1),
        [(1024, 1024, 1), (3, 3, 1, 4)],
    ),
    ("conv2d 2x2, 256x256x1 to 4", partial(ops.conv2d, stride=2), [(256, 256, 1), (2, 2, 1, 4)]),
    (
        "conv2d 7x7, 64x64x256, depthwise",
        partial(ops.conv2d, padding=3, groups=256),
        [(64, 64, 256), (7, 7, 1, 256)],
    ),
    (
        "conv2d 3x3, 128x128x128",
        partial(ops.conv2d, padding=1),
        [(128, 128, 128), (3, 3, 128, 128)],
    ),
    ("conv2d 3x3, 16x16x512", partial(ops.conv2d, padding=1), [(16, 16, 512), (3, 3, 512, 512)]),
    (
        "conv2d 3x3, group norm, 256x256x128",
        normed_conv,
        [(256, 256, 128), (3, 3, 128, 128), (128,)],
    ),
    ("patch_embed 1024x1024", ops.patch_embed, [(1024, 1024, 3), (7, 7, 3, 96)]),
    (
        "patch_embed 1024x1024, planar",
        partial(ops.patch_embed, planar=True),
        [(3, 1024, 1024), (7, 7, 3, 96)],
    ),
    ("layer_norm 65536x96", ops.layer_norm, [(65536, 96), (96,), (96,)]),
    ("layer_norm 4096x256", ops.layer_norm, [(4096, 256), (256,), (256,)]),
    ("layer_norm, GELU, 262144x4", partial(ops.layer_norm, gelu=True), [(262144, 4), (4,), (4,)]),
    ("rope2d 256x256x256", partial(ops.rope2d, heads=4), [(256, 256, 256), (16,)]),
    ("rope2d, planar", partial(ops.rope2d, heads=4, planar=True), [(256, 256, 256), (16,)]),
    ("adaptive_avg_pool 256x256x256 to 16", partial(ops.adaptive_avg_pool, size=16), [(256,) * 3]),
    (
        "adaptive_avg_pool, planar, to 37",
        partial(ops.adaptive_avg_pool, size=37, planar=True),
        [(256,) * 3],
    ),
    ("patch_merge 256x256x32 to 64", ops.patch_merge, [(256, 256, 32), (128, 64)]),
    (
        "patch_expand 128x128x64 to 32",
        ops.patch_expand,
        [(128, 128, 64), (256, 256, 32), (64, 128)],
    ),
    ("token_embed 512x512x16 to 32", ops.token_embed, [(512, 512, 16), (16, 32)]),
    ("to_fp8 65536x96", ops.to_fp8, [(65536, 96)]),
    ("softmax 4096x4096", ops.softmax, [(4096, 4096)]),
    ("softmax 32768x8", ops.softmax, [(32768, 8)]),
    ("rope 28736x256", partial(ops.rope, rotated=28672), [(28736, 256)] + [(4096, 256)] * 2),
    ("add 65536x96", ops.add, [(65536, 96)] * 2),
    ("max_pool2 256x256x192", ops.max_pool2, [(256, 256, 192)]),
    ("upsample_add 64x64x256", ops.upsample_add, [(64, 64, 256), (32, 32, 256)]),
    ("window_partition 64x64x384, 14", partial(ops.window_partition, window=14), [(64, 64, 384)]),
    ("window_partition 256x256x96, 8", partial(ops.window_partition, window=8), [(256, 256, 96)]),
    (
        "window_unpartition 64x64x384, 14",
        partial(ops.window_unpartition, size=(64, 64)),
        [(25, 14, 14, 384)],
    ),
]


def against_reference(word: str) -> None:
    print_header("Work", "Native, ms", "Reference, ms", "Ratio", "Default")
    for label, function, shapes in (row for row in WORK if word in row[0]):
        arguments, rivals = [normal(*shape) for shape in shapes], {}
        for choice in ("native", "reference"):
            with default_implementation(choice):
                rivals[choice] = partial(jax.jit(function).lower(*arguments).compile(), *arguments)
        lowered = jax.jit(function).lower(*arguments).as_text()
        default = "native" if "custom_call @jaxops_" in lowered else "reference"
        ours, theirs = race(rivals, rounds=8).values()
        print_row(
            label, f"{ours * 1e3:.3g}", f"{theirs * 1e3:.3g}", f"{theirs / ours:.2f}", default
        )


def against_pytorch(rows: int = 4096, inputs: int = 384, outputs: int = 1536) -> None:
    x, weight = normal(rows, inputs), normal(inputs, outputs)
    a, b = torch.tensor(np.asarray(x)), torch.tensor(np.asarray(weight))
    transposed, out = b.T.contiguous(), torch.empty(rows, outputs)
    rivals = {
        "jaxops": partial(ops.linear, x, weight),
        "PyTorch `linear`": partial(torch.nn.functional.linear, a, transposed),
        "PyTorch `mm` into a kept buffer": partial(torch.mm, a, b, out=out),
    }
    times = race(rivals, rounds=15)
    print_header(f"{rows}x{inputs}x{outputs}", "GFLOP/s", "Our rate over its")
    for name, seconds in times.items():
        rate = 2 * rows * inputs * outputs / seconds / 1e9
        print_row(name, f"{rate:.0f}", f"{seconds / times['jaxops']:.2f}")


if __name__ == "__main__":
    describe_machine("torch")
    against_reference("".join(sys.argv[1:]))
    if len(sys.argv) == 1:
        print()
        against_pytorch()
