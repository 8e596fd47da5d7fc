"""The rows of the detectors, at their published sizes, with random weights."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.sam2 import planar
from benchmarks.table import Call, Job, normal, with_compiled
from jaxops import nn
from jaxops.models import GroundingDino, RfDetr
from tests.models import detector_peers

GROUNDING_FLOPS, RF_FLOPS = 731e9, 96e9
# BERT's tokens of "a cat. a remote control.", which `detect` pads to 16.
IDS = np.array([[101, 1037, 4937, 1012, 1037, 6556, 2491, 1012, 102]])


@cache
def _rf_peer() -> Any:
    return detector_peers.make("RfDetr", num_labels=91, decoder_n_points=2).requires_grad_(False)


def _view(name: str, result: Any) -> Any:
    """The last layer's boxes, whose order may differ where two proposals nearly tie."""
    return np.sort(getattr(result, "boxes", result), 1)


def grounding_job(scale: int) -> Job:
    peer, pixels = detector_peers.make("GroundingDino"), normal(scale, 800, 1200, 3)
    model, ids = GroundingDino.from_state_dict(peer.state_dict(), peer.config), IDS.repeat(scale, 0)

    def peers() -> dict[str, Call]:
        def run(*inputs: torch.Tensor) -> torch.Tensor:
            return peer(*inputs).pred_boxes

        return {"transformers": partial(run, planar(pixels), torch.tensor(ids))}

    arguments = (
        model,
        pixels,
        jnp.pad(ids, ((0, 0), (0, 7))),
        None,
        jnp.ones(pixels.shape[:-1], bool),
    )
    call: Callable = GroundingDino.__call__
    return Job(call, arguments, GROUNDING_FLOPS, peers, plain=False, view=_view, tolerance=1e-3)


def rf_job(scale: int, int8: bool = False) -> Job:
    peer, pixels = _rf_peer(), normal(scale, 560, 560, 3)
    model = nn.pack_int8(RfDetr.from_state_dict(peer.state_dict(), peer.config, int8=int8))

    def peers() -> dict[str, Call]:
        def run(planes: torch.Tensor) -> tuple:
            out = peer(planes)
            return out.pred_boxes, out.logits

        planes = planar(pixels)
        return with_compiled("transformers", run, lambda each: lambda: each(planes)[0])

    tolerance = 0.2 if int8 else 1e-3
    return Job(
        RfDetr.__call__, (model, pixels), RF_FLOPS, peers, False, view=_view, tolerance=tolerance
    )


WORK = {
    "Grounding DINO tiny, 800x1200": grounding_job,
    "RF-DETR base, 560x560, int8, beside f32": partial(rf_job, int8=True),
    "RF-DETR base, 560x560": rf_job,
}
