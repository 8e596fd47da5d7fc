"""SAM 2.1 tiny in f32, beside transformers on PyTorch and on ONNX Runtime.

Run `python -m benchmarks.sam2`.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import torch
from skimage import data
from transformers import Sam2Model

from benchmarks.timing import THREADS, describe_machine, print_header, print_row, race
from jaxops.models import Sam2
from jaxops.models.sam2._pictures import to_pixels
from tests.models import peer
from tests.models.scenes import TINY
from tests.support import relative_error


class Encoder(torch.nn.Module):
    def __init__(self, model: Sam2Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.model.get_image_embeddings(pixels))


def on_onnx_runtime(encoder: Encoder, pixels: torch.Tensor) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "encoder.onnx")
        torch.onnx.export(encoder, (pixels,), file, external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"pixels": pixels.numpy()})


def report(title: str, times: dict[str, float]) -> None:
    print_header(title, "ms", "Over ours")
    for name, seconds in times.items():
        print_row(name, f"{seconds * 1e3:.0f}", f"{seconds / times['jaxops']:.2f}")
    print()


def main() -> None:
    sam, model, photo = Sam2.from_pretrained(TINY), peer.load(TINY), data.astronaut()
    pixels = jax.device_put(to_pixels(photo, sam.image_size)[None])
    planar = torch.tensor(np.asarray(pixels)).permute(0, 3, 1, 2).contiguous()
    encoder = Encoder(model).eval()
    exported = on_onnx_runtime(encoder, planar)
    ours, plain = (
        jax.jit(lambda m, x, choice=choice: m.encode(x, implementation=choice))
        .lower(sam, pixels)
        .compile()
        for choice in (None, "reference")
    )
    describe_machine("torch", "transformers", "onnxruntime")

    with torch.inference_mode():
        embeddings = encoder(planar)
        want = peer.channels_last(model, embeddings)
        for got in (
            jax.tree.leaves(ours(sam, pixels)),
            peer.channels_last(model, map(torch.from_numpy, exported())),
        ):
            if max(map(relative_error, got, want)) > 1e-4:
                raise SystemExit("The rivals do not compute the same features.")
        rivals = {
            "jaxops": lambda: ours(sam, pixels),
            "PyTorch": lambda: encoder(planar),
            "ONNX Runtime": exported,
            "jaxops, plain-JAX references": lambda: plain(sam, pixels),
        }
        report("Encoder", race(rivals, rounds=15))

        # From a click in the photo's pixels to a boolean mask of its size.
        encoded, click = sam.encode_image(photo), [(220, 300)]
        rivals = {
            "jaxops": lambda: sam.segment(encoded, click),
            "transformers": lambda: peer.segment(model, embeddings, photo.shape[:2], click),
        }
        report("A further click", race(rivals, rounds=15))

    sizes = [program.memory_analysis().temp_size_in_bytes / 1e6 for program in (ours, plain)]
    print("XLA temporaries of the encoder: {:.0f} MB, and {:.0f} MB in plain JAX.".format(*sizes))


if __name__ == "__main__":
    main()
