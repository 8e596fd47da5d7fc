"""Records what transformers computes, for the tests that run without it.

Run `python -m tests.models.record` with the `peers` extra installed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
from transformers import Sam2Config, Sam2Model

from tests.models import peer, scenes


def small_shapes():
    model = Sam2Model(Sam2Config.from_dict(json.loads(json.dumps(scenes.SMALL_CONFIG))))
    return {name: list(tensor.shape) for name, tensor in model.state_dict().items()}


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


if __name__ == "__main__":
    shapes = small_shapes()
    lines = ",\n".join(f"{json.dumps(name)}: {shape}" for name, shape in shapes.items())
    (scenes.RECORDED / "small_shapes.json").write_text(f"{{\n{lines}\n}}\n")
    with tempfile.TemporaryDirectory() as folder:
        values = small_values(scenes.write_small_checkpoint(Path(folder), shapes))
    np.savez_compressed(scenes.RECORDED / "small.npz", **values)
    np.savez_compressed(scenes.RECORDED / "tiny.npz", **tiny_values())
