"""Records what transformers computes, for the tests that run without it.

Run `python -m tests.models.record` with the `peers` extra installed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from transformers import Sam2Model, Sam2VideoModel

from tests.models import clips, peer, scenes, video_peer


def shapes_of(kind, config):
    model = kind(kind.config_class.from_dict(json.loads(json.dumps(config))))
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


def small_shapes():
    return shapes_of(Sam2Model, scenes.SMALL_CONFIG)


def small_video_shapes():
    return shapes_of(Sam2VideoModel, clips.SMALL_VIDEO_CONFIG)


def small_values(folder):
    model = peer.load(folder)
    pixels, prompts = scenes.small_inputs()
    embeddings = peer.encode(model, pixels)
    values = {f"features/{i}": x for i, x in enumerate(peer.channels_last(model, embeddings))}
    for label, prompt in prompts.items():
        results = peer.decode(model, embeddings, **prompt)
        values |= {f"{label}/{i}": x for i, x in enumerate(results)}
    return values


def tiny_values():
    model = peer.load(scenes.TINY)
    image, prompts = scenes.photos()["coffee"]
    pixels = peer.preprocess(image)
    embeddings = peer.encode(model, pixels)
    features = peer.channels_last(model, peer.encode(model, scenes.waves()[None]))
    values = {f"features/{i}": scenes.sample(x[0]) for i, x in enumerate(features)}
    for i, prompt in enumerate(prompts):
        masks, scores = peer.segment(model, embeddings, image.shape[:2], **prompt)
        values |= {f"masks/{i}": masks, f"scores/{i}": scores}
    return values


def small_video_values(folder):
    model, values = video_peer.load(folder), {}
    for label, script in clips.SCRIPTS.items():
        solo = video_peer.Solo(model, clips.NOISE[: clips.LENGTHS.get(label)])
        values |= {f"{label}/{i}": x for i, x in enumerate(clips.play(solo, script))}
    return values


def tiny_video_values():
    frames = list(clips.photo_clip())
    solo, masks, scores = video_peer.Solo(video_peer.load(scenes.TINY), frames), [], []
    for index, frame in enumerate(frames):
        masks.append(
            solo.step(frame, None if index else {"cup": clips.PHOTO_PROMPTS["cup"]})["cup"]
        )
        scores.append(solo.outputs["cup"].object_score)
    return {"masks": np.array(masks), "object_scores": np.array(scores)}


def record_small(name, shapes, write, values):
    lines = ",\n".join(f"{json.dumps(tensor)}: {shape}" for tensor, shape in shapes.items())
    (scenes.RECORDED / f"{name}_shapes.json").write_text(f"{{\n{lines}\n}}\n")
    with tempfile.TemporaryDirectory() as folder:
        np.savez_compressed(scenes.RECORDED / f"{name}.npz", **values(write(Path(folder), shapes)))


if __name__ == "__main__":
    record_small("small", small_shapes(), scenes.write_small_checkpoint, small_values)
    record_small("small_video", small_video_shapes(), clips.write_checkpoint, small_video_values)
    np.savez_compressed(scenes.RECORDED / "tiny.npz", **tiny_values())
    np.savez_compressed(scenes.RECORDED / "tiny_video.npz", **tiny_video_values())
