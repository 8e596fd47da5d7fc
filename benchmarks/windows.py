"""Window layers beside their peers: `python -m benchmarks.windows [blocks] [unets]`."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.timing import THREADS, compiled, describe_machine, print_header, print_row, race
from jaxops import ops
from jaxops.models import WindowUNet
from jaxops.nn import WindowBlock

BLOCKS = [(256, 256, 96, 8), (272, 480, 64, 8), (540, 960, 32, 4)]
UNETS = {"l2": ((384, 640, 16), "float16"), "fp8": ((736, 1280, 32), "float8_e4m3fn")}
HEAD_WIDTH = 32
ROUNDS = 7


def draw(shape, dtype="float32"):
    return jnp.asarray(
        np.random.default_rng(0).standard_normal(shape, "f4").astype(jnp.dtype(dtype))
    )


def score_terms(block, h, w):
    """Swin's table [heads, t, t], and its mask [windows, 1, t, t] if it is shifted."""
    n, shift = block.window, block.shift[0]
    y, x = np.divmod(np.arange(n * n), n)
    steps = (y[:, None] - y + n - 1) * (2 * n - 1) + x[:, None] - x + n - 1
    table = np.ascontiguousarray(np.asarray(block.table)[steps].transpose(2, 0, 1))
    regions = 2 * (np.arange(h) >= h - shift)[:, None] + (np.arange(w) >= w - shift)
    regions = regions.reshape(h // n, n, w // n, n).swapaxes(1, 2).reshape(-1, 1, n * n)
    mask = np.where(regions[..., None] == regions[..., None, :], 0, -100).astype("f4")
    return table, mask if shift else None


def jax_block(block, table, mask, x):
    (h, w, c), n, shift = x.shape, block.window, block.shift[0]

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


@torch.inference_mode()
def torch_block(block, terms, x):
    (h, w, c), n, shift, f = x.shape, block.window, block.shift[0], torch.nn.functional
    u = f.layer_norm(x, (c,), *block.norm1)
    u = u.roll((-shift, -shift), (0, 1)) if shift else u
    u = u.view(h // n, n, w // n, n, c).transpose(1, 2).reshape(-1, n * n, c)
    q, k, v = (
        f.linear(u, *block.qkv).view(-1, n * n, 3, block.heads, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
    )
    out = f.scaled_dot_product_attention(q, k, v, terms).transpose(1, 2)
    out = out.reshape(h // n, w // n, n, n, c).transpose(1, 2).reshape(h, w, c)
    x = x + f.linear(out.roll((shift, shift), (0, 1)) if shift else out, *block.projection)
    return x + f.linear(
        f.gelu(f.linear(f.layer_norm(x, (c,), *block.norm2), *block.up)), *block.down
    )


def gemm_rate():
    """The best of three libraries, in FLOP/s."""
    a, b = draw((4096, 1024)), draw((1024, 1024))
    tensors, out = [torch.tensor(np.asarray(x)) for x in (a, b)], torch.empty(4096, 1024)
    rivals = {"XLA": compiled(jnp.matmul, a, b)[0], "jaxops": compiled(ops.linear, a, b)[0]}
    times = race(rivals | {"PyTorch": lambda: torch.mm(*tensors, out=out).shape}, ROUNDS)
    rates = {name: 2 * 4096 * 1024**2 / seconds for name, seconds in times.items()}
    print("GEMM, GFLOP/s:", ", ".join(f"{name} {r / 1e9:.0f}" for name, r in rates.items()), "\n")
    return max(rates.values())


def blocks():
    rate = gemm_rate()
    names = "jaxops", "Plain JAX", "PyTorch", "Ratio", "Share of GEMM rate", "Temporaries (plain)"
    print_header("Map, window", "Shift", *names)
    for h, w, c, n in BLOCKS:
        for shift in (0, n // 2):
            block = WindowBlock.init(
                jax.random.key(0), c, heads=c // HEAD_WIDTH, window=n, shift=shift
            )
            x, (table, mask) = draw((h, w, c)), score_terms(block, h, w)
            ours, memory = compiled(lambda block, x: block(x), block, x)
            plain, plain_memory = compiled(jax_block, *jax.device_put((block, table, mask, x)))
            tensors = jax.tree.map(lambda a: torch.tensor(np.asarray(a).T.copy()), block)
            terms = torch.tensor(table[None] if mask is None else table + mask)
            peers = {
                "jax": plain,
                "torch": partial(torch_block, tensors, terms, torch.tensor(np.asarray(x))),
            }
            for peer in peers.values():
                np.testing.assert_allclose(ours(), peer(), atol=1e-4)
            pairs = [race({"ours": ours, "peer": peer}, ROUNDS) for peer in peers.values()]
            best = min(pairs, key=lambda pair: pair["peer"])
            flops = 2 * h * w * c * (12 * c + 2 * n * n)
            print_row(
                f"{h}x{w}x{c}, {n}",
                shift,
                *(f"{1e3 * t:.0f} ms" for t in (best["ours"], *(pair["peer"] for pair in pairs))),
                f"{best['peer'] / best['ours']:.1f}x",
                f"{flops / best['ours'] / rate:.0%}",
                f"{memory:.1f} MB ({plain_memory:.0f} MB)",
            )


def unets():
    print_header("U-Net", "Input", "jaxops", "Reference", "Ratio", "Temporaries (reference)")
    for name, (shape, dtype) in UNETS.items():
        net = WindowUNet.preset(jax.random.key(0), name, dtype=dtype).pack()
        (ours, memory), (reference, reference_memory) = (
            compiled(
                lambda net, x, frame, choice=choice: net(x, frame=frame, implementation=choice),
                net,
                draw(shape, dtype),
                jnp.int32(1),
            )
            for choice in (None, "reference")
        )
        times = race({"ours": ours, "reference": reference}, 5)
        print_row(
            name,
            f"{'x'.join(map(str, shape))} {dtype}",
            *(f"{1e3 * t:.0f} ms" for t in times.values()),
            f"{times['reference'] / times['ours']:.1f}x",
            f"{memory:.0f} MB ({reference_memory:.0f} MB)",
        )


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    describe_machine("torch")
    for part in sys.argv[1:] or ("blocks", "unets"):
        {"blocks": blocks, "unets": unets}[part]()
        print()
