"""The rows of single ops. Most sizes are those of SAM 2."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import plain_torch
from benchmarks.table import Job, normal, tensors, with_gradients, with_torch_gradients
from jaxops import ops


def _op(name: str, **options: Any) -> Callable:
    return lambda ops, *arrays: getattr(ops, name)(*arrays, **options)


def _norm_linear(ops: Any, x: Any, weight: Any, bias: Any, scale: Any) -> Any:
    return ops.linear(x, weight, bias, norm=(scale, scale))


def _chained_linear(ops: Any, x: Any, weight: Any) -> Any:
    """Alone, so small a product would be timed as mostly the dispatch of its program."""
    for _ in range(20):
        x = ops.linear(x, weight)
    return x


def _mlp(ops: Any, x: Any, up: Any, bias: Any, down: Any, scale: Any) -> Any:
    return ops.mlp(x, up, bias, down, scale, norm=(scale, scale), residual=x)


def _biased_attention(ops: Any, q: Any, bias: Any) -> Any:
    return ops.attention(q, q, q, bias=bias)


def _normed_conv(ops: Any, x: Any, kernel: Any, scale: Any) -> Any:
    fused = {"norm": (scale, scale), "norm_groups": 8, "pre_activation": "silu"}
    return ops.conv2d(x, kernel, padding=1, padding_mode="reflect", **fused)


def row(
    function: Callable,
    batched: list[tuple[int, ...]],
    shared: Any = (),
    macs: float = 0,
    in_torch: bool = True,
    gradients: bool = False,
) -> Callable[[int], Job]:
    """`function` takes a namespace of ops, and arrays. The `batched` ones grow along axis 0."""

    def make(n: int) -> Job:
        shapes = [*((n * first, *rest) for first, *rest in batched), *shared]
        arrays = tuple(normal(*shape, scale=1 / 8) for shape in shapes)
        ours = partial(function, ops)

        def peers() -> dict:
            bind = with_torch_gradients if gradients else partial
            return {"PyTorch": bind(partial(function, plain_torch), *tensors(arrays))}

        flops = 2 * macs * (3 if gradients else 1)
        return Job(
            with_gradients(ours) if gradients else ours, arrays, flops, peers if in_torch else dict
        )

    return make


def linear(rows: int, k: int, n: int, **more: Any) -> Callable:
    return row(_op("linear"), [(rows, k)], [(k, n)], rows * k * n, **more)


def mlp(rows: int, c: int, **more: Any) -> Callable:
    weights = [(c, 4 * c), (4 * c,), (4 * c, c), (c,)]
    return row(_mlp, [(rows, c)], weights, 8 * rows * c * c, **more)


def attention(q: int, k: int, heads: int, d: int, **more: Any) -> Callable:
    shapes = [(1, n, heads, d) for n in (q, k, k)]
    return row(_op("attention"), shapes, macs=2 * q * k * heads * d, **more)


def conv(side: int, kernel: tuple[int, ...], gradients: bool = False, **options: int) -> Callable:
    taps, _, inputs, outputs = kernel
    macs = (side // options.get("stride", 1) * taps) ** 2 * inputs * outputs
    x = (1, side, side, inputs * options.get("groups", 1))
    return row(_op("conv2d", **options), [x], [kernel], macs, gradients=gradients)


def single(
    name: str, *shapes: tuple[int, ...], shared: Any = (), macs: float = 0, **options: Any
) -> Callable:
    in_torch = hasattr(plain_torch, name) and not options.keys() & _NOT_IN_TORCH
    return row(_op(name, **options), list(shapes), shared, macs, in_torch)


_NOT_IN_TORCH = {"planar", "gelu", "pool_queries", "rotated"}
_CUBE, _STEM = (1, 256, 256, 256), {"shared": [(7, 7, 3, 96)], "macs": 256**2 * 147 * 96}
WORK = {
    "linear 4096x384x1536": linear(4096, 384, 1536),
    "linear 4096x384x1536, gradients": linear(4096, 384, 1536, gradients=True),
    "linear 65536x96x288, norm": row(
        _norm_linear, [(65536, 96)], [(96, 288), (288,), (96,)], 65536 * 96 * 288
    ),
    "linear 8x256x256, 20 in a row": row(_chained_linear, [(8, 256)], [(256, 256)], 160 * 256**2),
    "linear 8x2048x2048": linear(8, 2048, 2048),
    "linear 1x4096x4096": linear(1, 4096, 4096),
    "linear 65536x32x4": linear(65536, 32, 4),
    "mlp 65536x96": mlp(65536, 96),
    "mlp 4096x384": mlp(4096, 384),
    "mlp 4096x384, gradients": mlp(4096, 384, gradients=True),
    "mlp 8x512": mlp(8, 512),
    "attention 4096x4096, 4 heads of 96": attention(4096, 4096, 4, 96),
    "attention 4096x4096, gradients": attention(4096, 4096, 4, 96, gradients=True),
    "attention 8x4096, 8 heads of 16": attention(8, 4096, 8, 16),
    "attention 4096x8, 8 heads of 16": attention(4096, 8, 8, 16),
    "attention 64 of 49x49, bias": row(
        _biased_attention, [(64, 49, 3, 32)], [(1, 3, 49, 49)], 128 * 49**2 * 96
    ),
    "window_attention 64x64, 14": single(
        "window_attention", (1, 64, 64, 3, 4, 96), macs=2 * 848**2 * 384, window=14
    ),
    "window_attention 256x256, 8, pooled": single(
        "window_attention", (1, 256, 256, 3, 2, 96), macs=128**3 * 192, window=8, pool_queries=True
    ),
    "conv2d 3x3, 128x128x64 to 256, stride 2": conv(128, (3, 3, 64, 256), stride=2, padding=1),
    "conv2d 3x3, 1024x1024x1 to 4, stride 2": conv(1024, (3, 3, 1, 4), stride=2, padding=1),
    "conv2d 2x2, 256x256x1 to 4, stride 2": conv(256, (2, 2, 1, 4), stride=2),
    "conv2d 7x7, 64x64x256, depthwise": conv(64, (7, 7, 1, 256), padding=3, groups=256),
    "conv2d 3x3, 128x128x128": conv(128, (3, 3, 128, 128), padding=1),
    "conv2d 3x3, 128x128x128, gradients": conv(128, (3, 3, 128, 128), True, padding=1),
    "conv2d 3x3, 16x16x512": conv(16, (3, 3, 512, 512), padding=1),
    "conv2d 3x3, 256x256x128, group norm": row(
        _normed_conv, [(1, 256, 256, 128)], [(3, 3, 128, 128), (128,)], 9 * 2**30, in_torch=False
    ),
    "patch_embed 1024x1024": single("patch_embed", (1, 1024, 1024, 3), **_STEM),
    "patch_embed 1024x1024, planar": single(
        "patch_embed", (1, 3, 1024, 1024), planar=True, **_STEM
    ),
    "layer_norm 65536x96": single("layer_norm", (65536, 96), shared=[(96,)] * 2),
    "layer_norm 65536x96, gradients": row(
        _op("layer_norm"), [(65536, 96)], [(96,)] * 2, gradients=True
    ),
    "layer_norm 4096x256": single("layer_norm", (4096, 256), shared=[(256,)] * 2),
    "layer_norm 262144x4, GELU": single("layer_norm", (262144, 4), shared=[(4,)] * 2, gelu=True),
    "rope2d 256x256x256": row(lambda ops, x, f: ops.rope2d(x, 2 + f, heads=4), [_CUBE], [(16,)]),
    "adaptive_avg_pool 256x256x256 to 16": single("adaptive_avg_pool", _CUBE, size=16),
    "adaptive_avg_pool, planar, to 37": single("adaptive_avg_pool", _CUBE, size=37, planar=True),
    "patch_merge 256x256x32 to 64": single(
        "patch_merge", (256, 256, 32), shared=[(128, 64)], macs=2**27
    ),
    "patch_expand 128x128x64 to 32": single(
        "patch_expand", (128, 128, 64), (256, 256, 32), shared=[(64, 128)], macs=2**27
    ),
    "patch_expand 32x32x512 to 256": single(
        "patch_expand", (32, 32, 512), (64, 64, 256), shared=[(512, 1024)], macs=2**29
    ),
    "token_embed 512x512x16 to 32": single(
        "token_embed", (512, 512, 16), shared=[(16, 32)], macs=2**27
    ),
    "to_fp8 65536x96": single("to_fp8", (65536, 96)),
    "softmax 4096x4096": single("softmax", (4096, 4096)),
    "softmax 32768x8": single("softmax", (32768, 8)),
    "rope 28736x256": single("rope", (1, 28736, 256), shared=[(4096, 256)] * 2, rotated=28672),
    "add 65536x96": single("add", (65536, 96), (65536, 96)),
    "max_pool2 256x256x192": single("max_pool2", (1, 256, 256, 192)),
    "upsample_add 64x64x256": single("upsample_add", (1, 64, 64, 256), (1, 32, 32, 256)),
    "window_partition 64x64x384, 14": single("window_partition", (1, 64, 64, 384), window=14),
    "window_partition 256x256x96, 8": single("window_partition", (1, 256, 256, 96), window=8),
    "window_unpartition 64x64x384, 14": single(
        "window_unpartition", (1, 25, 14, 14, 384), size=(64, 64)
    ),
}
