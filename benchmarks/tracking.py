"""SAM 2.1 tiny's tracker and automatic masks in f32, beside transformers.

Run `python -m benchmarks.tracking [PART ...]`.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from skimage import data

from benchmarks.timing import describe_machine, print_header, print_row, race
from jaxops.models import Prompt, Sam2
from tests.models import clips, scenes

PROMPTS = clips.PHOTO_PROMPTS | {"wall": Prompt([(310, 300)]), "tower": Prompt([(570, 300)])}
FULL = 16  # The first frame that has all its memories and pointers.


def rivals(names: list[str], rounds: int) -> dict[str, Callable[[], object]]:
    """Each takes its next uint8 frame to full-size masks. The banks are filled with one frame."""
    import torch

    from jaxops.models.sam2._pictures import to_pixels
    from tests.models import video_peer

    frames = list(clips.photo_clip())[:2]
    tracker, model = Sam2.from_pretrained(scenes.TINY).tracker(), video_peer.load(scenes.TINY)
    tracker.step(frames[0], {name: PROMPTS[name] for name in names})
    for _ in range(FULL - 1):
        tracker.step(frames[1])

    session = video_peer.session_of(model, frames[:1])
    for name in names:
        video_peer.add_prompt(model, session, name, 0, PROMPTS[name])
    model(session, frame_idx=0)

    def theirs(index: int | None = None) -> object:
        pixels = torch.from_numpy(to_pixels(frames[1], model.image_size)).permute(2, 0, 1)
        out = model(session, frame_idx=index or next(indices), frame=pixels.contiguous())
        return (
            torch.nn.functional.interpolate(out.pred_masks, frames[1].shape[:2], mode="bilinear")
            > 0
        )

    theirs(1)
    for outputs in session.output_dict_per_obj.values():
        tracked = outputs["non_cond_frame_outputs"]
        tracked |= dict.fromkeys(range(2, FULL), tracked[1])
    indices = iter(range(FULL, FULL + rounds + 1))
    return {"jaxops": lambda: tracker.step(frames[1]), "transformers": theirs}


def speed() -> None:
    print_header("Objects", "jaxops, s", "transformers, s", "Ratio")
    for count, rounds in ((1, 7), (4, 3)):
        ours, theirs = race(rivals(list(PROMPTS)[:count], rounds), rounds).values()
        print_row(count, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}")


def sizes() -> None:
    sam, full = Sam2.from_pretrained(scenes.TINY), []
    print_header("Size", "s a frame", "Median IoU", "Least IoU", "Other verdicts")
    for size in (1024, 512):
        tracker, masks, times = sam.tracker(size=size), [], []
        for index, frame in enumerate(clips.photo_clip()):
            start = time.perf_counter()
            masks += tracker.step(frame, None if index else clips.PHOTO_PROMPTS).values()
            times.append(time.perf_counter() - start)
        pairs = list(zip(masks, full := full or masks, strict=True))
        overlaps = [scenes.iou(a, b) for a, b in pairs if a.any() and b.any()]
        figures = np.median(times[FULL:]), np.median(overlaps), min(overlaps)
        differing = sum(a.any() != b.any() for a, b in pairs)
        print_row(size, *(f"{x:.3f}" for x in figures), f"{differing} of {len(pairs)}")


def _resident() -> list[int]:
    """This process's MB, now and at their peak."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return [round(int(status[key].split()[0]) * 1024 / 1e6) for key in ("VmRSS", "VmHWM")]


def _watch(label: str, model: str, marks: tuple[int, ...]) -> None:
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    tracker, frames = Sam2.from_pretrained(model).tracker(), list(clips.photo_clip())
    for index in range(marks[-1] + 1):
        tracker.step(frames[index % len(frames)], None if index else {"cup": PROMPTS["cup"]})
        if index in marks:
            compilations = sum(name.endswith("backend_compile_duration") for name in events)
            print_row(label, index, *_resident(), compilations)


def memory() -> None:
    print_header("Model", "Frame", "Resident, MB", "Peak, MB", "Compilations so far")
    with tempfile.TemporaryDirectory() as folder:
        shapes = json.loads((scenes.RECORDED / "small_video_shapes.json").read_text())
        small = str(clips.write_checkpoint(Path(folder), shapes))
        for arguments in (("tiny", scenes.TINY, (0, 20)), ("small random", small, (0, 200, 2000))):
            process = multiprocessing.get_context("spawn").Process(target=_watch, args=arguments)
            process.start()
            process.join()


def everything() -> None:
    sam = Sam2.from_pretrained(scenes.TINY)
    encoded = sam.encode_image(data.coins()[..., None].repeat(3, 2))
    sam.segment_all(encoded, grid=2)
    print_header("Grid", "s", "Masks")
    for grid in (16, 32):
        start = time.perf_counter()
        found = sam.segment_all(encoded, grid=grid)
        print_row(grid, f"{time.perf_counter() - start:.1f}", len(found.masks))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, sizes, memory, everything)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; or all")
    describe_machine("torch", "transformers")
    for name in parser.parse_args().parts or parts:
        parts[name]()
        print()
