"""The rows of NAF."""

import copy
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.table import Job, normal, tensors, with_compiled, with_gradients
from jaxops import ops
from jaxops.models import Naf
from tests.models.naf_peer import random_model

HEADS, WIDTH, CHANNELS, KERNEL = 4, 64, 1024, 9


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
    return *(normal(*shape) for shape in shapes), normal(coarse, coarse, HEADS, CHANNELS // HEADS)


DENSE = partial(ops.neighborhood_upsample, kernel_size=KERNEL), plain_dense
SAMPLE = partial(ops.neighborhood_sample, kernel_size=KERNEL), plain_sample
ATTENTION = {
    "dense": (DENSE, 3),  # Ours and the peer, and how many of q, k, v and uv they take.
    "12,000 points": (SAMPLE, 4),
}


def cells_of(scale):
    """The side of the coarse map: 32, or 10 for a tenth of the pixels."""
    return round(32 * scale**0.5)


def attention_job(name, gradients, scale):
    (rivals, count), cells = ATTENTION[name], cells_of(scale)
    ours, plain = (with_gradients(f, 3) if gradients else f for f in rivals)
    arrays = (*maps(16 * cells, cells), points(round(12_000 * scale)))[:count]
    scored, mixed = (512**2, 512**2) if name == "dense" else (4 * 12_000, 12_000)
    macs = KERNEL**2 * (scored * HEADS * WIDTH + mixed * CHANNELS) * (3 if gradients else 1)
    return Job(ours, arrays, 2 * macs, plain=plain, other_size=0.1)


def model_job(scale):
    peer, cells = random_model(), cells_of(scale)
    with tempfile.TemporaryDirectory() as folder:
        torch.save(peer.state_dict(), Path(folder, "naf.pth"))
        naf = Naf.from_pretrained(Path(folder, "naf.pth"))
    size = 16 * cells, 16 * cells
    arrays = normal(*size, 3), normal(cells, cells, CHANNELS), points(round(12_000 * scale))

    def with_encoder(encoder):
        """The attention loops over windows that depend on the points, and is not compiled."""
        model = copy.deepcopy(peer)
        del model.image_encoder
        model.image_encoder = encoder
        return partial(model.sample, *tensors(arrays), size)

    return Job(
        Naf.sample,
        (naf, *arrays),
        2 * 512**2 * 4 * 10 * 128**2,
        lambda: with_compiled("PyTorch", peer.image_encoder, with_encoder),
        plain=False,
        other_size=0.1,
    )


WORK = {
    f"NAF attention, {name}{', gradients' * gradients}": partial(attention_job, name, gradients)
    for gradients in (False, True)
    for name in ATTENTION
}
WORK["NAF, the model at 12,000 points"] = model_job
