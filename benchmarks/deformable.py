"""Deformable attention in f32, on the pyramid of an 800 x 1333 image.

Run `python -m benchmarks.deformable`. Besides the extra `peers`, it needs
`pip install --no-build-isolation torch-ms-deform-attn`, which compiles against your PyTorch.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch_ms_deform_attn import ms_deform_attn, ms_deform_attn_core_pytorch
from transformers import DeformableDetrConfig
from transformers.models.deformable_detr import modeling_deformable_detr as detr

from benchmarks.timing import describe_machine, print_header, print_row, race
from jaxops import nn, ops
from jaxops.checkpoint._state_dict import StateDict
from jaxops.models._deformable import attention_from
from tests.support import relative_error

LEVELS = ((100, 167), (50, 84), (25, 42), (13, 21))
PIXELS, HEADS, WIDTH, POINTS = sum(h * w for h, w in LEVELS), 8, 32, 4
SHAPES = torch.tensor(LEVELS)
STARTS = torch.tensor([0, *np.cumsum(np.prod(LEVELS, 1))[:-1]])
_rng = np.random.default_rng(0)


def normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, "f4")


def references(queries: int) -> np.ndarray:
    """An encoder's are its pixels' centres, and a decoder's anywhere."""
    if queries == PIXELS:
        return np.asarray(nn.encoder_reference_points(LEVELS))[None]
    return _rng.random((1, queries, 1, 2), "f4").repeat(len(LEVELS), 2)


def workload(queries: int, spread: str) -> list[np.ndarray]:
    """Value, locations, weights and a cotangent."""
    shape = (1, queries, HEADS, len(LEVELS), POINTS)
    locations = _rng.random((*shape, 2), "f4")
    if spread == "near":  # A deviation of two of the level's pixels.
        offsets = 2 * normal(*shape, 2) / np.array(LEVELS, "f4")[:, None, ::-1]
        locations = references(queries)[:, :, None, :, None] + offsets
    weights = _rng.random(shape, "f4") / 8
    return [normal(1, PIXELS, HEADS, WIDTH), locations, weights, normal(1, queries, HEADS, WIDTH)]


def in_jax(implementation: Any, gradients: bool) -> Any:
    def forward(value: Any, *points: Any) -> Any:
        return ops.deformable_attention(value, LEVELS, *points, implementation=implementation)

    def run(*arrays: Any) -> Any:
        out, pull_back = jax.vjp(forward, *arrays[:3])
        return (out, *pull_back(arrays[3])) if gradients else (out,)

    return jax.jit(run)


def in_torch(forward: Callable, gradients: bool, arrays: list[np.ndarray]) -> Callable[[], Any]:
    *inputs, cotangent = (torch.tensor(x) for x in arrays)
    inputs = [x.requires_grad_(gradients) for x in inputs]

    def run() -> Any:
        out = forward(*inputs)
        return (
            (out, *torch.autograd.grad(out, inputs, cotangent.flatten(2))) if gradients else (out,)
        )

    return run


def agree(ours: Any, theirs: Any) -> None:
    # A few points lie so near a kink that their slopes differ.
    for a, b in zip(ours, theirs, strict=True):
        if not relative_error(np.ravel(a), b.detach().numpy().ravel()) < 1e-2:
            raise SystemExit("The rivals do not compute the same thing.")


def the_op() -> None:
    peers = {
        "torch-ms-deform-attn": lambda v, *rest: ms_deform_attn(v, SHAPES, STARTS, *rest),
        "`grid_sample`": lambda v, *rest: ms_deform_attn_core_pytorch(v, LEVELS, *rest),
    }
    print_header("Queries", "Locations", "Pass", "ms", *peers, "plain JAX")
    for queries in (PIXELS, 900):
        for spread in ("near", "uniform"):
            arrays = workload(queries, spread)
            placed = jax.device_put(arrays)
            for gradients in (False, True):
                rivals = {"jaxops": partial(in_jax(None, gradients), *placed)}
                rivals |= {name: in_torch(f, gradients, arrays) for name, f in peers.items()}
                rivals["plain JAX"] = partial(in_jax("reference", gradients), *placed)
                agree(rivals["jaxops"](), rivals["torch-ms-deform-attn"]())
                # In pairs: after a rival has freed gigabytes, the next one's pages come in slowly.
                ours = rivals.pop("jaxops")
                times = [
                    [*race({"jaxops": ours, name: run}, 3 if i else 10).values()]
                    for i, (name, run) in enumerate(rivals.items())
                ]
                label = "with gradients" if gradients else "forward"
                ratios = (f"{theirs / own:.1f}" for own, theirs in times)
                print_row(queries, spread, label, f"{times[0][0] * 1e3:.3g}", *ratios)


def growth_and_memory() -> None:
    print_header("Pass", "10 x 22,223 queries over 22,223", "Temporaries, MB", "In plain JAX")
    small, large = (jax.device_put(workload(n * PIXELS, "uniform")) for n in (1, 10))
    for gradients in (False, True):
        ours, plain = in_jax(None, gradients), in_jax("reference", gradients)
        times = race({"small": partial(ours, *small), "large": partial(ours, *large)}, rounds=5)
        sizes = [
            f.lower(*small).compile().memory_analysis().temp_size_in_bytes for f in (ours, plain)
        ]
        label = "with gradients" if gradients else "forward"
        print_row(
            label, f"{times['large'] / times['small']:.1f}", *(f"{n / 1e6:.0f}" for n in sizes)
        )


def the_module() -> None:
    module = detr.DeformableDetrMultiscaleDeformableAttention(DeformableDetrConfig(), HEADS, POINTS)
    module.requires_grad_(False).sampling_offsets.weight.normal_(std=2 / 16)
    state = StateDict({f"m.{k}": x.numpy() for k, x in module.state_dict().items()}, "transformers")
    block = jax.device_put(
        attention_from(state, "m", HEADS * WIDTH, HEADS, (POINTS,) * len(LEVELS))
    )
    call = jax.jit(lambda block, *arrays: block(*arrays, LEVELS))
    print_header("Queries", "The module, ms", "transformers")
    for queries in (PIXELS, 900):
        arrays = (
            normal(1, queries, HEADS * WIDTH),
            normal(1, PIXELS, HEADS * WIDTH),
            references(queries),
        )
        query, source, points = map(torch.tensor, arrays)
        rivals = {
            "jaxops": partial(call, block, *jax.device_put(arrays)),
            "transformers": partial(
                module,
                query,
                encoder_hidden_states=source,
                reference_points=points,
                spatial_shapes=SHAPES,
                spatial_shapes_list=LEVELS,
            ),
        }
        agree([rivals["jaxops"]()], rivals["transformers"]()[:1])
        ours, theirs = race(rivals, rounds=8).values()
        print_row(queries, f"{ours * 1e3:.3g}", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    describe_machine("torch", "torch-ms-deform-attn", "transformers")
    print("Each peer's column is its time over ours.\n")
    for table in (the_op, growth_and_memory, the_module):
        table()
        print()
