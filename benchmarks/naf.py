"""NAF beside its peers: `python -m benchmarks.naf [ops] [model] [memory]`."""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import THREADS, compiled, describe_machine, print_header, print_row, race
from jaxops import ops
from jaxops.models import Naf

HEADS, WIDTH, CHANNELS, KERNEL = 4, 64, 1024, 9


def draw(*shape):
    return jnp.asarray(np.random.default_rng(len(shape)).standard_normal(shape, "f4"))


def points(count):
    return jnp.asarray(np.random.default_rng(0).random((count, 2), "f4"))


def plain_dense(q, k, v):
    """Two matrix products for each coarse cell, a row of cells at a time. The maps are square."""
    side, cells = len(q), len(k)
    d, starts = side // cells, np.clip(np.arange(cells) - KERNEL // 2, 0, cells - KERNEL)

    def row(band):
        queries, top = band
        taps = starts[:, None] + np.arange(KERNEL)
        keys, values = (jax.lax.dynamic_slice_in_dim(x, top, KERNEL)[:, taps] for x in (k, v))
        scores = jnp.einsum("ycxhd,icjhd->chyxij", queries, keys) * WIDTH**-0.5
        return jnp.einsum("chyxij,icjhe->ycxhe", jax.nn.softmax(scores, (-2, -1)), values)

    out = jax.lax.map(row, (q.reshape(cells, d, cells, d, HEADS, WIDTH), starts))
    return out.reshape(side, side, HEADS, -1)


def plain_sample(q, k, v, uv):
    dense, at = plain_dense(q, k, v), jnp.clip(uv * len(q) - 0.5, 0, len(q) - 1)
    (x, y), (right, down) = at.astype(int).T, (at % 1).T[..., None, None]
    x1, y1 = jnp.minimum(x + 1, len(q) - 1), jnp.minimum(y + 1, len(q) - 1)
    top, bottom = ((1 - right) * dense[i, x] + right * dense[i, x1] for i in (y, y1))
    return (1 - down) * top + down * bottom


def maps(fine, coarse):
    shapes = (fine, fine, HEADS, WIDTH), (coarse, coarse, HEADS, WIDTH)
    return *(draw(*shape) for shape in shapes), draw(coarse, coarse, HEADS, CHANNELS // HEADS)


def with_gradients(function, *arrays):
    out, pull_back = jax.vjp(function, *arrays)
    return pull_back(out)[:3]


DENSE = partial(ops.neighborhood_upsample, kernel_size=KERNEL), plain_dense
SAMPLE = partial(ops.neighborhood_sample, kernel_size=KERNEL), plain_sample
# Ours and the peer, and how many of q, k, v and uv they take.
WORK = {
    "Dense": (DENSE, 3),
    "Points": (SAMPLE, 4),
    "Dense, with gradients": ([partial(with_gradients, f) for f in DENSE], 3),
    "Points, with gradients": ([partial(with_gradients, f) for f in SAMPLE], 4),
}


def attention():
    print_header("Work", "jaxops", "Plain JAX", "Ratio", "Temporaries (plain)")
    arrays = (*maps(512, 32), points(12_000))
    for label, (rivals, count) in WORK.items():
        (ours, memory), (peer, peer_memory) = (compiled(f, *arrays[:count]) for f in rivals)
        for a, b in zip(*(jax.tree.leaves(run()) for run in (ours, peer)), strict=True):
            assert jnp.linalg.norm(a[::7] - b[::7]) < 1e-4 * jnp.linalg.norm(b[::7])
        times = race({"ours": ours, "peer": peer}, 3 if "gradients" in label else 5)
        print_row(
            label,
            *(f"{1e3 * t:.0f} ms" for t in times.values()),
            f"{times['peer'] / times['ours']:.1f}x",
            f"{memory:.0f} MB ({peer_memory:.0f} MB)",
        )


def model():
    import torch

    from tests.models.naf_peer import random_model

    torch.set_num_threads(THREADS)
    peer = random_model()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(peer.state_dict(), Path(folder, "naf.pth"))
        naf = Naf.from_pretrained(Path(folder, "naf.pth"))
    arrays = draw(512, 512, 3), draw(32, 32, CHANNELS), points(12_000)
    ours, memory = compiled(Naf.sample, naf, *arrays)
    theirs = partial(peer.sample, *(torch.tensor(np.asarray(x)) for x in arrays), (512, 512))
    with torch.inference_mode():
        assert np.linalg.norm(ours() - theirs().numpy()) < 1e-4 * np.linalg.norm(ours())
        times = race({"ours": ours, "peer": theirs}, 5)
    print_header("", "jaxops", "PyTorch", "Ratio", "Temporaries")
    ratio = f"{times['peer'] / times['ours']:.1f}x"
    print_row("`Naf.sample`", *(f"{t:.2f} s" for t in times.values()), ratio, f"{memory:.0f} MB")


def largest():
    arguments = Naf.init(jax.random.key(0)), draw(1024, 1024, 3), draw(64, 64, CHANNELS)
    run, _ = compiled(Naf.sample, *arguments, points(30_000))
    start = time.perf_counter()
    run().block_until_ready()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"1024x1024, 30,000 points: {time.perf_counter() - start:.1f} s, peak {peak:.2f} GB.")


def memory():
    """In a process of its own, and first, since a child starts with its parent's peak."""
    subprocess.run(
        [sys.executable, "-c", "from benchmarks.naf import largest; largest()"], check=True
    )


if __name__ == "__main__":
    describe_machine("torch")
    for name, part in {"memory": memory, "ops": attention, "model": model}.items():
        if name in (sys.argv[1:] or [name]):
            part()
            print()
