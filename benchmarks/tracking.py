"""The rows of SAM 2.1 tiny's tracker: from a uint8 frame to full-size masks, with a full bank."""

import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.sam2 import DECODER_FLOPS, ENCODER_FLOPS, models, photos
from benchmarks.table import Call, Job
from jaxops.media._pixels import to_pixels
from jaxops.models import Prompt, Sam2
from tests.models import clips, scenes, video_peer

# What an object is does not change its time.
PROMPTS = clips.PHOTO_PROMPTS | {
    "rocket": Prompt(box=(300, 120, 345, 136)),
    "wall": Prompt(box=(215, 137, 415, 427)),
}
FULL = 16  # The first frame that has all its memories and pointers.
MEMORY_FLOPS = 430e9  # To read and to write the memory of one object, done the direct way.


def _transformers(frames: list, prompts: dict[str, Prompt]) -> dict[str, Call]:
    """Its bank is filled with copies of one frame's memory."""
    model = video_peer.load(scenes.TINY)
    session = video_peer.session_of(model, frames[:1])
    for name, prompt in prompts.items():
        video_peer.add_prompt(model, session, name, 0, prompt)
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


def frame_job(objects: int, int8: bool, scale: int) -> Job:
    """It grows by frames. Seven fill the bank's maps, which are nearly all of its tokens."""
    sam = Sam2.from_pretrained(scenes.TINY, int8=True) if int8 else models()[0]
    prompts = dict([*PROMPTS.items()][:objects])
    frames, tracker = list(itertools.islice(clips.photo_clip(), 2)), sam.tracker()
    tracker.step(frames[0], prompts)
    for _ in range(6):
        tracker.step(frames[1])
    return Job(
        _pure_step,
        (sam, sam.track_state(), photos()[0]),
        ENCODER_FLOPS + objects * (MEMORY_FLOPS + DECODER_FLOPS),
        partial(_transformers, frames, prompts),
        plain=False,
        whole=lambda: [[*tracker.step(frames[1]).values()] for _ in range(scale)],
        view=lambda _, masks: np.asarray(masks).squeeze(),
        tolerance=0.2,  # The banks differ, and so do a few pixels of the mask's edge.
    )


WORK = {
    "SAM 2, a video frame with four objects": partial(frame_job, 4, False),
    "SAM 2, a video frame in int8, beside f32": partial(frame_job, 1, True),
    "SAM 2, a video frame with one object": partial(frame_job, 1, False),
}
