"""The rows of deformable attention, on the pyramid of an 800 x 1333 image."""

from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.table import (
    Job,
    normal,
    tensors,
    with_compiled,
    with_gradients,
    with_torch_gradients,
)
from jaxops import nn, ops
from jaxops.checkpoint import _tensors
from jaxops.models._deformable import attention_table

LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))
PIXELS, HEADS, WIDTH, POINTS = sum(h * w for h, w in LEVELS), 8, 32, 4
SHAPES = torch.tensor(LEVELS)
STARTS = torch.tensor([0, *np.cumsum(np.prod(LEVELS, 1))[:-1]])
_rng = np.random.default_rng(0)


def references(queries: int) -> np.ndarray:
    """An encoder's are its pixels' centres, and a decoder's anywhere."""
    if queries == PIXELS:
        return np.asarray(nn.encoder_reference_points(LEVELS))[None]
    return _rng.random((1, queries, 1, 2), "f4").repeat(len(LEVELS), 2)


def op_job(queries: int, spread: str, gradients: bool, scale: int) -> Job:
    shape = (1, scale * queries, HEADS, len(LEVELS), POINTS)
    locations = _rng.random((*shape, 2), "f4")
    if spread == "near":  # A deviation of two of the level's pixels.
        offsets = 2 * normal(*shape, 2) / np.array(LEVELS, "f4")[:, None, ::-1]
        locations = references(queries).repeat(scale, 1)[:, :, None, :, None] + offsets
    arrays = normal(1, PIXELS, HEADS, WIDTH), locations, _rng.random(shape, "f4") / 8

    def ours(value: Any, *points: Any) -> Any:
        return ops.deformable_attention(value, LEVELS, *points)

    def peers() -> dict:
        from torch_ms_deform_attn import ms_deform_attn, ms_deform_attn_core_pytorch

        forwards = {
            "torch-ms-deform-attn": lambda v, *rest: ms_deform_attn(v, SHAPES, STARTS, *rest),
            "`grid_sample`": lambda v, *rest: ms_deform_attn_core_pytorch(v, LEVELS, *rest),
        }
        bind = with_torch_gradients if gradients else partial
        return {name: bind(forward, *tensors(arrays)) for name, forward in forwards.items()}

    function = with_gradients(ours) if gradients else ours
    flops = 2 * 4 * WIDTH * np.prod(shape) * (3 if gradients else 1)
    # A few points lie so near a kink that their slopes differ.
    return Job(function, jax.device_put(arrays), flops, peers, tolerance=1e-2)


def module_job(queries: int, scale: int) -> Job:
    from transformers import DeformableDetrConfig
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    module = detr.DeformableDetrMultiscaleDeformableAttention(DeformableDetrConfig(), HEADS, POINTS)
    module.requires_grad_(False).sampling_offsets.weight.normal_(std=2 / 16)
    c, sizes = HEADS * WIDTH, {"heads": HEADS, "levels": len(LEVELS), "points": POINTS}
    shapes = _tensors.blank(nn.DeformableAttention.init, c, **sizes)
    block = _tensors.load(shapes, attention_table(""), module.state_dict(), "transformers", ("",))
    arrays = normal(scale, queries, c), normal(scale, PIXELS, c), references(queries)

    def peers() -> dict:
        query, source, points = tensors(arrays)
        levels = {"spatial_shapes": SHAPES, "spatial_shapes_list": LEVELS}
        given = {"encoder_hidden_states": source, "reference_points": points, **levels}
        return with_compiled("transformers", module, lambda each: lambda: each(query, **given)[0])

    samples = HEADS * len(LEVELS) * POINTS
    flops = 2 * (PIXELS * c * c + queries * (c * (c + 3 * samples) + 4 * WIDTH * samples))
    arguments = jax.device_put((block, *arrays))
    return Job(lambda block, *arrays: block(*arrays, LEVELS), arguments, flops, peers)


WORK = {
    f"deformable, {queries} queries, {spread}{', gradients' * gradients}": partial(
        op_job, queries, spread, gradients
    )
    for queries in (PIXELS, 900)
    for spread in ("near", "uniform")
    for gradients in (False, True)
}
WORK |= {f"deformable module, {n} queries": partial(module_job, n) for n in (PIXELS, 900)}
