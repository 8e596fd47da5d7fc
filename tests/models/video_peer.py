"""transformers' SAM 2 tracker, for one object, behind the methods of `Tracker`.

On corrections it is made to do what the original does.
"""

from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import interpolate
from transformers import Sam2VideoInferenceSession, Sam2VideoModel

from jaxops.media._pixels import to_pixels


def load(name):
    return Sam2VideoModel.from_pretrained(name).eval().requires_grad_(False)


def session_of(model, frames):
    pixels = np.stack([to_pixels(frame, model.image_size) for frame in frames])
    height, width = frames[0].shape[:2]
    video = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
    return Sam2VideoInferenceSession(
        video=video, video_height=height, video_width=width, dtype=torch.float32
    )


def add_prompt(model, session, name, index, prompt):
    number, side = session.obj_id_to_idx(name), model.image_size
    session.obj_with_new_inputs = [*session.obj_with_new_inputs, name]
    session.remove_point_inputs(number, index)
    session.remove_mask_inputs(number, index)
    if prompt.mask is not None:
        mask = torch.tensor(prompt.mask).float()[None, None]
        mask = interpolate(mask, (side, side), mode="bilinear", antialias=True) >= 0.5
        return session.add_mask_inputs(number, index, mask.float())
    points = list(prompt.points or [])
    labels = list(prompt.labels or [1] * len(points))
    if prompt.box is not None:
        points, labels = [prompt.box[:2], prompt.box[2:], *points], [2, 3, *labels]
    scale = side / torch.tensor([session.video_width, session.video_height])
    inputs = {
        "point_coords": torch.tensor([[points]]) * scale,
        "point_labels": torch.tensor([[labels]]),
    }
    return session.add_point_inputs(number, index, inputs)


class Solo:
    def __init__(self, model, frames):
        self.model, self.session = model, session_of(model, frames)
        self.index, self.reverse, self.last, self.outputs = 0, False, None, {}

    def seek(self, index, reverse):
        self.index, self.reverse = index, reverse

    def step(self, frame, prompts=None):
        index, self.index = self.index, self.index + (-1 if self.reverse else 1)
        return self.prompt(index, frame, prompts) if prompts or self.outputs else {}

    def correct(self, prompts):
        return self.prompt(self.last, None, prompts)

    def _like_the_original(self, stack, earlier):
        model = self.model
        run, decode, as_output = (
            model._run_single_frame_inference,
            model._single_frame_forward,
            model._use_mask_as_output,
        )

        def through_small_logits(*arguments):
            with mock.patch.object(
                model, "_single_frame_forward", partial(decode, multimask_output=False)
            ):
                out = as_output(*arguments)
            out.high_res_masks = interpolate(out.pred_masks, scale_factor=4, mode="bilinear")
            return out

        fed_back = partial(run, prev_sam_mask_logits=torch.tensor(earlier)[None].clamp(-32, 32))
        stack.enter_context(mock.patch.object(model, "_run_single_frame_inference", fed_back))
        stack.enter_context(mock.patch.object(model, "_use_mask_as_output", through_small_logits))

    def prompt(self, index, _, prompts):
        (name,) = prompts or self.outputs
        session = self.session
        with ExitStack() as stack:
            if prompts:
                add_prompt(self.model, session, name, index, prompts[name])
                if index == self.last:
                    self._like_the_original(stack, self.outputs[name].logits)
                else:  # Only the last frame can be corrected. Any other counts as untracked.
                    session.frames_tracked_per_obj[0].pop(index, None)
                    session.output_dict_per_obj[0]["non_cond_frame_outputs"].pop(index, None)
            out = self.model(session, frame_idx=index, reverse=self.reverse)
        logits, score = out.pred_masks[0], out.object_score_logits.item()
        self.last, self.outputs[name] = (
            index,
            SimpleNamespace(logits=logits.numpy(), object_score=score),
        )
        size = (session.video_height, session.video_width)
        return {name: interpolate(logits[None], size, mode="bilinear")[0, 0].numpy() > 0}
