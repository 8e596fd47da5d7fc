"""The rows of SAM 2.1 tiny's tracker: from a uint8 frame to full-size masks, with a full bank."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.sam2 import DECODER_FLOPS, ENCODER_FLOPS, models, photos
from benchmarks.table import Call, Job
from jaxops.media._pixels import to_pixels
from jaxops.models import Sam2
from tests.models import clips, scenes, video_peer

CUP = clips.PHOTO_PROMPTS["cup"]
FULL = 16  # The first frame that has all its memories and pointers.
MEMORY_FLOPS = 430e9  # To read and to write the memory of one object.


def _transformers(frames: list) -> dict[str, Call]:
    """Its bank is filled with copies of one frame's memory."""
    model = video_peer.load(scenes.TINY)
    session = video_peer.session_of(model, frames[:1])
    video_peer.add_prompt(model, session, "cup", 0, CUP)
    model(session, frame_idx=0)
    indices = itertools.chain([1], itertools.count(FULL))

    def step() -> Any:
        pixels = torch.from_numpy(to_pixels(frames[1], model.image_size)).permute(2, 0, 1)
        logits = model(session, frame_idx=next(indices), frame=pixels.contiguous()).pred_masks
        return torch.nn.functional.interpolate(logits, frames[1].shape[:2], mode="bilinear") > 0

    step()
    for outputs in session.output_dict_per_obj.values():
        tracked = outputs["non_cond_frame_outputs"]
        tracked |= dict.fromkeys(range(2, FULL), tracked[1])
    return {"transformers": step}


def _pure_step(sam: Sam2, state: Any, pixels: Any) -> Any:
    return sam.track(state, sam.encode(pixels), FULL)


def frame_job(scale: int) -> Job:
    """It grows by frames. Seven fill the bank's maps, which are nearly all of its tokens."""
    sam = models()[0]
    frames, tracker = list(itertools.islice(clips.photo_clip(), 2)), sam.tracker()
    tracker.step(frames[0], {"cup": CUP})
    for _ in range(6):
        tracker.step(frames[1])
    return Job(
        _pure_step,
        (sam, sam.track_state(), photos()[0]),
        ENCODER_FLOPS + MEMORY_FLOPS + DECODER_FLOPS,
        partial(_transformers, frames),
        plain=False,
        whole=lambda: [[*tracker.step(frames[1]).values()] for _ in range(scale)],
        view=lambda _, masks: np.asarray(masks)[0, 0],
        tolerance=0.2,  # The banks differ, and so do a few pixels of the mask's edge.
    )


WORK = {"SAM 2, a video frame": frame_job}
