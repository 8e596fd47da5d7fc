"""The rows of window layers."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.table import (
    Job,
    in_bf16,
    normal,
    tensors,
    with_compiled,
    with_gradients,
    with_torch_gradients,
)
from jaxops.models import Swin, WindowUNet
from jaxops.nn import WindowBlock

BLOCKS = [(256, 256, 96, 8), (272, 480, 64, 8), (540, 960, 32, 4)]
UNETS = {"l2": ((384, 640, 16), "float16"), "fp8": ((736, 1280, 32), "float8_e4m3fn")}
HEAD_WIDTH, MEMBERS = 32, 8
SWIN_TINY, SWIN_TINY_FLOPS = "microsoft/swin-tiny-patch4-window7-224", 9e9
LAYERS = ("qkv", "projection", "up", "down")


def table_rows(n):
    """The row of Swin's table for each query and key."""
    y, x = np.divmod(np.arange(n * n), n)
    return (y[:, None] - y + n - 1) * (2 * n - 1) + x[:, None] - x + n - 1


def shift_mask(block, h, w):
    """Swin's mask [windows, 1, t, t], if it is shifted."""
    n, shift = block.window, block.shift[0]
    regions = 2 * (np.arange(h) >= h - shift)[:, None] + (np.arange(w) >= w - shift)
    regions = regions.reshape(h // n, n, w // n, n).swapaxes(1, 2).reshape(-1, 1, n * n)
    return (
        np.where(regions[..., None] == regions[..., None, :], 0, -100).astype("f4")
        if shift
        else None
    )


def jax_block(block, x, mask):
    (h, w, c), n, shift = x.shape, block.window, block.shift[0]
    table = block.table[table_rows(n)].transpose(2, 0, 1)

    def norm(x, scale, bias):
        return jax.nn.standardize(x, epsilon=1e-5) * scale + bias

    def dense(x, weight, bias):
        return x @ weight + bias

    u = jnp.roll(norm(x, *block.norm1), (-shift, -shift), (0, 1))
    u = u.reshape(h // n, n, w // n, n, c).swapaxes(1, 2).reshape(-1, n * n, c)
    q, k, v = jnp.moveaxis(
        dense(u, *block.qkv).reshape(-1, n * n, 3, block.heads, HEAD_WIDTH), 2, 0
    )
    scores = jnp.einsum("wqhd,wkhd->whqk", q * HEAD_WIDTH**-0.5, k) + table
    out = jnp.einsum(
        "whqk,wkhd->wqhd", jax.nn.softmax(scores if mask is None else scores + mask), v
    )
    out = out.reshape(h // n, w // n, n, n, c).swapaxes(1, 2).reshape(h, w, c)
    x = x + dense(jnp.roll(out, (shift, shift), (0, 1)), *block.projection)
    hidden = jax.nn.gelu(dense(norm(x, *block.norm2), *block.up), approximate=False)
    return x + dense(hidden, *block.down)


def torch_block(terms, block, x):
    """`terms` makes what is added to the scores, from the table."""
    (h, w, c), n, shift, f = x.shape, block.window, block.shift[0], torch.nn.functional
    u = f.layer_norm(x, (c,), *block.norm1)
    u = u.roll((-shift, -shift), (0, 1)) if shift else u
    u = u.view(h // n, n, w // n, n, c).transpose(1, 2).reshape(-1, n * n, c)
    q, k, v = (
        f.linear(u, *block.qkv).view(-1, n * n, 3, block.heads, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
    )
    out = f.scaled_dot_product_attention(q, k, v, terms(block.table)).transpose(1, 2)
    out = out.reshape(h // n, w // n, n, n, c).transpose(1, 2).reshape(h, w, c)
    x = x + f.linear(out.roll((shift, shift), (0, 1)) if shift else out, *block.projection)
    return x + f.linear(
        f.gelu(f.linear(f.layer_norm(x, (c,), *block.norm2), *block.up)), *block.down
    )


def transposed(block):
    """Between our layout of the matrices and PyTorch's."""
    pairs = {name: getattr(block, name) for name in LAYERS}
    return replace(block, **{name: (np.asarray(w).T.copy(), b) for name, (w, b) in pairs.items()})


def swin(c, n, shift, seed=0):
    return WindowBlock.init(jax.random.key(seed), c, heads=c // HEAD_WIDTH, window=n, shift=shift)


def block_flops(tokens, c, n):
    return 2 * tokens * c * (12 * c + 2 * n * n)


def block_job(h, w, c, n, shift, gradients, scale):
    block, x = swin(c, n, shift), normal(scale * h, w, c)
    mask = shift_mask(block, scale * h, w)

    def peers():
        rows, added, *arguments = tensors((table_rows(n), mask, transposed(block), x))

        def terms(table):
            table = table[rows].permute(2, 0, 1)[None].contiguous()
            return table if added is None else table + added

        fixed, bind = terms(arguments[0].table), with_torch_gradients if gradients else partial
        run = partial(torch_block, terms if gradients else lambda _: fixed)
        return with_compiled("PyTorch", run, lambda each: bind(each, *arguments))

    def view(name, result):
        if "torch" not in name.lower() or not gradients:
            return result
        return transposed(jax.tree.structure(block).unflatten(result[:-1])), result[-1]

    ours, plain = (
        with_gradients(function, 2) if gradients else function
        for function in (lambda block, x, _: block(x), jax_block)
    )
    flops = block_flops(h * w, c, n) * (3 if gradients else 1)
    return Job(
        ours, (block, x, jax.device_put(mask)), flops, peers, plain, view=view, tolerance=1e-3
    )


def model_job(scale):
    from transformers import SwinForImageClassification

    pixels = normal(8 * scale, 224, 224, 3)

    def peers():
        model = SwinForImageClassification.from_pretrained(SWIN_TINY).eval()
        planar = tensors(pixels).permute(0, 3, 1, 2)
        return with_compiled("PyTorch", model, lambda each: lambda: each(planar).logits)

    arguments = Swin.from_pretrained(SWIN_TINY), pixels
    return Job(lambda swin, x: swin(x).logits, arguments, 8 * SWIN_TINY_FLOPS, peers)


def ensemble_job(gradients, scale):
    blocks, x = [swin(64, 8, 4, seed) for seed in range(MEMBERS)], normal(scale * 64, 120, 64)
    function = with_gradients(WindowBlock.__call__, 1) if gradients else WindowBlock.__call__
    one, stack = jax.jit(function), partial(jax.tree.map, lambda *xs: jnp.stack(xs))
    return Job(
        jax.vmap(function, (0, None)),
        (stack(*blocks), x),
        MEMBERS * block_flops(64 * 120, 64, 8) * (3 if gradients else 1),
        lambda: {"eight calls": lambda: [one(block, x) for block in blocks]},
        plain=False,
        view=lambda name, results: results if name == "jaxops" else stack(*results),
    )


def unet_flops(net, tokens):
    def per_token(layer):
        own = [*(getattr(layer, name) for name in LAYERS), *layer.embed]
        by_cell = sum(pair[0].size for pair in (layer.merge, layer.expand) if pair) / 4
        inner = len(layer.projection[0])
        products = 1 if layer.qkv[0].shape[1] == inner else 2
        return sum(weight.size for weight, _ in own) + by_cell + products * layer.window**2 * inner

    levels = [*zip(net.encoders, net.decoders, strict=True), net.middle]
    return sum(2 * tokens / 4**i * sum(map(per_token, level)) for i, level in enumerate(levels))


def unet_job(name, scale):
    (h, *shape), dtype = UNETS[name]
    net = WindowUNet.preset(jax.random.key(0), name, dtype=dtype)
    arguments = net.pack(), normal(scale * h, *shape).astype(dtype), jnp.int32(1)
    # A flipped FP8 code changes everything after it, so these two nets only roughly agree.
    tolerance = 0.5 if name == "fp8" else 1e-2
    return Job(
        lambda net, x, frame: net(x, frame=frame),
        arguments,
        unet_flops(net, h * shape[0]),
        tolerance=tolerance,
    )


WORK = {"Swin-T, eight pictures of 224": model_job}
WORK |= {
    f"swin {h}x{w}x{c}, window {n}{', shifted' * bool(shift)}{', gradients' * gradients}": partial(
        block_job, h, w, c, n, shift, gradients
    )
    for h, w, c, n in BLOCKS
    for gradients in ((False, True) if c == 64 else (False,))
    for shift in (0, n // 2)
}
WORK |= in_bf16("swin 256x256x96, window 8", partial(block_job, *BLOCKS[0], 0, False))
WORK["swin 64x120x64, 8 sets of weights"] = partial(ensemble_job, False)
WORK["swin 64x120x64, 8 sets, gradients"] = partial(ensemble_job, True)
WORK |= {
    f"U-Net {name}, {'x'.join(map(str, shape))}": partial(unet_job, name)
    for name, (shape, _) in UNETS.items()
}
