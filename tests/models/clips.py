"""The clips on which the tracker is compared with transformers, and what is done on each."""

import numpy as np
from skimage import data

from jaxops.models import Prompt
from tests.models.scenes import SMALL_CONFIG, write_small_checkpoint

SMALL_VIDEO_CONFIG = {
    "model_type": "sam2_video",
    "image_size": 64,
    "vision_config": SMALL_CONFIG["vision_config"] | {"fpn_hidden_size": 128},
    "prompt_encoder_config": {"hidden_size": 128, "image_size": 64},
    "mask_decoder_config": SMALL_CONFIG["mask_decoder_config"] | {"hidden_size": 128},
    "memory_attention_hidden_size": 128,
    "memory_attention_num_layers": 2,
    "memory_attention_feed_forward_hidden_size": 48,
    "memory_attention_rope_feat_sizes": [4, 4],
    "memory_encoder_hidden_size": 128,
    "mask_downsampler_embed_dim": 128,
    "memory_fuser_embed_dim": 128,
    "memory_fuser_intermediate_dim": 40,
}

NOISE = np.random.RandomState(0).randint(0, 256, (60, 6, 10, 3), "uint8").repeat(8, 1).repeat(8, 2)
BLOB = np.hypot(*(np.indices((48, 80)) - np.array([20, 45])[:, None, None])) < 15

CLICK, OTHER_CLICK = Prompt([(50, 20)]), Prompt([(12, 40)])
CLICKS, BOX = Prompt([(10, 10), (70, 30), (40, 5)], [1, 0, 1]), Prompt(box=(8, 6, 60, 40))


def write_checkpoint(folder, shapes):
    biases = {"mask_decoder.pred_obj_score_head.proj_out.bias": -0.1}  # So objects come and go.
    return write_small_checkpoint(folder, shapes, SMALL_VIDEO_CONFIG, biases)


def steps(count):
    return [("step", None)] * count


# What is done to one object. Each is a `Tracker` method and its arguments, without the frame.
SCRIPTS = {
    "click": [("step", CLICK), *steps(39)],
    "short": [("step", BOX), *steps(7)],
    "mask": [
        ("step", Prompt(mask=BLOB)),
        *steps(4),
        ("step", Prompt(mask=~BLOB & BLOB)),
        *steps(3),
    ],
    "late": [*steps(8), ("step", CLICKS), *steps(12)],
    "further-prompts": [
        each for p in (CLICK, BOX, CLICKS) * 2 for each in [("step", p), *steps(2)]
    ],
    "ahead": [("prompt", 9, BOX), ("step", CLICK), *steps(13)],
    "corrected": [
        *[("step", CLICK), ("correct", CLICKS), *steps(33)],
        *[("correct", OTHER_CLICK), ("correct", CLICKS), *steps(4)],
    ],
    "corrected-mask": [("step", CLICK), *steps(3), ("correct", Prompt(mask=BLOB)), *steps(3)],
    "earlier-frame": [("step", CLICK), *steps(6), ("prompt", 4, BOX), *steps(4)],
    "both-ways": [("seek", 20, False), ("step", CLICK), *steps(38), ("seek", 20, True), *steps(21)],
}
LENGTHS = {"short": 8}


def play(tracker, script, name="a"):
    """Runs a script on `NOISE`, and gives the object's outputs, stacked."""
    outputs = []
    for action, *numbers, last in script:
        if action == "seek":
            tracker.seek(*numbers, reverse=last)
            continue
        frames = {"step": [tracker.index], "prompt": numbers, "correct": []}[action]
        masks = getattr(tracker, action)(*numbers, *NOISE[frames], last and {name: last})
        if name in masks:
            outputs.append(tracker.outputs[name])
    return summary([out.logits[0] for out in outputs], [out.object_score for out in outputs])


def summary(logits, object_scores):
    """A quarter of the logits, which is small enough to commit."""
    return np.asarray(logits)[:, ::2, 1::2], np.asarray(object_scores)


PHOTO_PROMPTS = {"cup": Prompt(box=(20, 150, 160, 300)), "cat": Prompt(box=(480, 20, 600, 140))}


def photo_clip(cat_from=0, is_empty=False):
    """A cup crosses a drifting photo and hides wholly behind a wall, while a cat passes above.

    With `cat_from`, the cat is that many frames late, and so comes in from the right.
    """
    scene, wall = data.rocket(), np.repeat(data.brick()[:290, :200, None], 3, 2)

    def oval(photo, height, width):
        y, x = (np.linspace(-1, 1, n) for n in (height, width))
        return photo[: 2 * height : 2, : 2 * width : 2], np.hypot(y[:, None], x) <= 1

    cup, cat = oval(data.coffee()[10:, 150:], 150, 140), oval(data.chelsea()[40:, 120:], 120, 120)
    for t in range(36):
        frame = np.roll(scene, -2 * t, 1)
        things = (cup, 150 + t, 20 + 13 * t), (cat, 20, 480 - 11 * (t - cat_from))
        for (pixels, inside), y, x in () if is_empty else things:
            part = frame[y : y + len(pixels), x : x + pixels.shape[1]]
            shown = inside[:, : part.shape[1]]
            part[shown] = pixels[:, : part.shape[1]][shown]
        frame[137:, 215:415] = wall
        yield frame
