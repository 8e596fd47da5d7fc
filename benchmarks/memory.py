"""The memory of whole processes, on Linux: `python -m benchmarks.memory [PART ...]`.

Only the process that runs PyTorch imports it.
"""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.report import describe_machine, print_header, print_row
from jaxops.models import GroundingDino, Naf, Sam2
from tests.models import clips, scenes


def _resident() -> list[int]:
    """This process's MB, now and at their peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [round(int(status[key].split()[0]) * 1024 / 1e6) for key in ("VmRSS", "VmHWM")]


def _alone(function: Callable, *arguments: Any) -> None:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def encoder_loss(sam: Sam2, pixels: jax.Array) -> jax.Array:
    return sum(jnp.square(x).mean() for x in jax.tree.leaves(sam.encode(pixels)))


def encoder_gradient(sam: Sam2, pixels: jax.Array) -> Any:
    return jax.grad(encoder_loss)(sam, pixels).image_encoder


def _gradient(library: str) -> None:
    pixels = np.random.default_rng(0).standard_normal((1, 1024, 1024, 3), "f4")
    if library == "PyTorch":
        from benchmarks import sam2
        from tests.models import peer

        sam2.torch_gradient(peer.load(scenes.TINY), sam2.planar(pixels))()
    else:
        jax.block_until_ready(jax.jit(encoder_gradient)(Sam2.from_pretrained(scenes.TINY), pixels))
    print_row(f"SAM 2 encoder, gradients, in {library}", *_resident(), "")


def gradients() -> None:
    for library in ("jaxops", "PyTorch"):
        _alone(_gradient, library)


def _track(label: str, model: str, marks: tuple[int, ...]) -> None:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    tracker, frames = Sam2.from_pretrained(model).tracker(), list(clips.photo_clip())
    prompts = {"cup": clips.PHOTO_PROMPTS["cup"]}
    for index in range(marks[-1] + 1):
        tracker.step(frames[index % len(frames)], None if index else prompts)
        if index in marks:
            compilations = sum(name.endswith("backend_compile_duration") for name in events)
            print_row(f"Tracking, {label}, frame {index}", *_resident(), compilations)


def tracking() -> None:
    with tempfile.TemporaryDirectory() as folder:
        shapes = json.loads((scenes.RECORDED / "small_video_shapes.json").read_text())
        small = str(clips.write_checkpoint(Path(folder), shapes))
        _alone(_track, "tiny", scenes.TINY, (0, 20))
        _alone(_track, "a small random model", small, (0, 200, 2000))


def _upsample() -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.random(shape, "f4") for shape in ((1024, 1024, 3), (64, 64, 1024), (30_000, 2))]
    jax.jit(Naf.sample)(Naf.init(jax.random.key(0)), *arrays).block_until_ready()
    print_row("NAF, 1024x1024 at 30,000 points", *_resident(), "")


def upsampling() -> None:
    _alone(_upsample)


def _detect(folder: str) -> None:
    detector, picture = GroundingDino.from_pretrained(folder), np.zeros((800, 1200, 3), "u1")
    for _ in range(2):
        detector.detect(picture, "cat. remote control")
    print_row("Grounding DINO tiny, loading and detecting", *_resident(), "")


def _write_detector(folder: str) -> None:
    from tests.models import detector_peers, detectors

    detector_peers.make("GroundingDino").save_pretrained(folder)
    Path(folder, "vocab.txt").write_text(detectors.VOCABULARY)


def detecting() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _alone(_write_detector, folder)
        _alone(_detect, folder)


def _idle() -> None:
    print_row("Only JAX and jaxops, imported", *_resident(), "")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gradients, tracking, upsampling, detecting)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; or all")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    describe_machine("torch", "transformers")
    print_header("Process", "Resident, MB", "Peak, MB", "Compilations so far")
    _alone(_idle)
    for name in chosen:
        parts[name]()
