"""The rows of SAM 2.1 tiny on pictures. Every peer runs transformers' model."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from skimage import data

from benchmarks.memory import encoder_gradient
from benchmarks.runtimes import on_onnx_runtime, on_openvino
from benchmarks.table import Call, Job, in_bf16, with_compiled
from jaxops import nn
from jaxops.media._pixels import to_pixels
from jaxops.models import Prompt, Sam2
from jaxops.models.sam2._automatic import BATCH, distinct
from jaxops.models.sam2._grid import GridDecoder
from tests.models import peer
from tests.models.scenes import TINY

# transformers does 291 GFLOP: it also projects the padding of windows, and does not fold the neck.
ENCODER_FLOPS, DECODER_FLOPS = 280e9, 3.6e9
GRID, CLICK_BATCH = 16, 4  # transformers is fastest with four clicks at once.


@cache
def models() -> tuple[Sam2, Any]:
    return Sam2.from_pretrained(TINY), peer.load(TINY)


def photos(count: int = 1) -> jax.Array:
    return jnp.stack([to_pixels(data.astronaut(), 1024)] * count)


def planar(pixels: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(pixels)).permute(0, 3, 1, 2).contiguous()


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.model.get_image_features(pixels).fpn_hidden_states)


@cache
def _exported() -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory()
    encoder, file = Encoder(models()[1]).eval(), Path(folder.name, "f32.onnx")
    torch.onnx.export(encoder, (planar(photos()),), file, external_data=False, verbose=False)
    return folder


def onnx_file() -> Path:
    return Path(_exported().name, "f32.onnx")


def onnx_file_in_int8() -> Path:
    """Dynamic quantisation. Its manual advises 7-bit weights on x86 without VNNI."""
    from onnxruntime import quantization

    file, flags = onnx_file().with_stem("int8"), Path("/proc/cpuinfo").read_text()
    narrow = "avx2" in flags and "vnni" not in flags
    quantization.quantize_dynamic(
        onnx_file(), file, ["MatMul"], per_channel=True, reduce_range=narrow
    )
    return file


def _f32_peers() -> dict[str, Call]:
    pixels = planar(photos())
    return {
        **with_compiled("PyTorch", Encoder(models()[1]), lambda each: partial(each, pixels)),
        "ONNX Runtime": partial(on_onnx_runtime(onnx_file()), pixels.numpy()),
        "OpenVINO": partial(on_openvino(onnx_file()), pixels.numpy()),
    }


def encoder_job(scale: int) -> Job:
    return Job(Sam2.encode, (models()[0], photos(scale)), ENCODER_FLOPS, _f32_peers)


def int8_job(peers: Callable[[], dict[str, Call]], scale: int) -> Job:
    arguments = nn.pack_int8(Sam2.from_pretrained(TINY, int8=True)), photos(scale)
    # accuracy.py measures what the rounding costs.
    return Job(Sam2.encode, arguments, ENCODER_FLOPS, peers, plain=False, tolerance=0.5)


def _int8_peers() -> dict[str, Call]:
    run = on_onnx_runtime(onnx_file_in_int8())
    return {"ONNX Runtime in int8": partial(run, planar(photos()).numpy())}


def torch_gradient(model: Any, pixels: torch.Tensor) -> Call:
    decoder = model.mask_decoder
    parts = torch.nn.ModuleList([model.vision_encoder, decoder.conv_s0, decoder.conv_s1])
    weights = dict(parts.requires_grad_().named_parameters())

    @torch.enable_grad()
    def run() -> Any:
        loss = sum(x.square().mean() for x in Encoder(model)(pixels))
        return dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True))

    return run


def gradient_job(scale: float) -> Job:
    side = round(32 * scale**0.5) * 32
    sam, pixels = models()[0], photos()[:, :side, :side]

    def view(name: str, gradients: Any) -> Any:
        """The first layer's gradient has passed through all the others."""
        if name == "jaxops":
            return gradients.stem.projection.bias
        return gradients["0.backbone.patch_embed.projection.bias"]

    return Job(
        encoder_gradient,
        (sam, pixels),
        3 * ENCODER_FLOPS,
        lambda: {"PyTorch": torch_gradient(peer.load(TINY), planar(pixels))},
        plain=False,
        view=view,
        tolerance=1e-3,
        other_size=0.1,
    )


def click_job(scale: int) -> Job:
    """From a click in an encoded photo's pixels to a boolean mask of its size."""
    (sam, model), photo, click = models(), data.astronaut(), [(220, 300)]
    encoded = sam.encode_image(photo)

    def peers() -> dict[str, Call]:
        embeddings = model.get_image_embeddings(planar(photos()))
        return {"transformers": lambda: peer.segment(model, embeddings, photo.shape[:2], click)[0]}

    return Job(
        Sam2.decode,
        (sam, encoded.features, 2 * jnp.array(click, "f4")),
        DECODER_FLOPS,
        peers,
        plain=False,
        whole=lambda: [
            each.masks for each in sam.segment_objects(encoded, [Prompt(click)] * scale)
        ],
        tolerance=2e-2,  # A few pixels of the mask's edge.
    )


def _all_by_transformers(model: Any, embeddings: Any, grid: int, size: tuple[int, int]) -> Any:
    """`segment_all` with its default limits, on transformers' decoder."""
    centres = (torch.arange(grid) + 0.5) * 1024 / grid
    scores, logits = [], []
    for clicks in torch.cartesian_prod(centres, centres).flip(1).split(CLICK_BATCH):
        out = model(image_embeddings=embeddings, input_points=clicks[None, :, None])
        is_good = out.iou_scores >= 0.8
        good = out.pred_masks[is_good]
        is_stable = (good > 1).sum((1, 2)) / (good > -1).sum((1, 2)) >= 0.95
        scores.append(out.iou_scores[is_good][is_stable])
        logits.append(good[is_stable])
    ranked = torch.cat(logits)[torch.cat(scores).argsort(descending=True, stable=True)]
    kept = ranked[distinct(np.packbits((ranked > 0).flatten(1).numpy(), 1), 0.7)]
    return torch.nn.functional.interpolate(kept[None], size, mode="bilinear")[0] > 0


def grid_job(scale: int) -> Job:
    """From an encoded photo to all of its masks, with `GRID` clicks along each side."""
    (sam, model), photo, grid = models(), data.astronaut(), round(GRID * scale**0.5)
    encoded = sam.encode_image(photo)

    def peers() -> dict[str, Call]:
        embeddings = model.get_image_embeddings(planar(photos()))
        run = partial(_all_by_transformers, model, embeddings, grid, photo.shape[:2])
        return {"transformers": run}

    return Job(
        lambda sam, features, clicks: GridDecoder.of(sam, features)(clicks, jnp.float32(0.8)),
        (sam, encoded.features, jnp.zeros((BATCH, 2))),
        GRID**2 * DECODER_FLOPS,
        peers,
        plain=False,
        whole=lambda: sam.segment_all(encoded, grid=grid).masks,
        tolerance=2e-2,  # A few pixels of the masks' edges.
    )


WORK = {
    "SAM 2 encoder": encoder_job,
    "SAM 2 encoder, int8, beside f32": partial(int8_job, _f32_peers),
    "SAM 2 encoder, int8, beside int8": partial(int8_job, _int8_peers),
    **in_bf16("SAM 2 encoder", encoder_job),
    "SAM 2 encoder, gradients": gradient_job,
    f"SAM 2, segment_all with {GRID**2} clicks": grid_job,
    "SAM 2, a further click": click_job,
}
