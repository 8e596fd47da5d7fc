"""Small detectors with random weights, and what they are run on."""

import functools
import string

import jax
import numpy as np

from jaxops.models import GroundingDino, RfDetr

# The words have BERT's numbers where the model depends on them.
_WORDS = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 1012: ".", 1029: "?"}
_WORDS |= dict(enumerate(["cat", "dog", "remote", "control", "##s", "st", "/"], 200))
_WORDS |= dict(enumerate(string.ascii_lowercase, 300))
VOCABULARY = "\n".join(_WORDS.get(i, f"[unused{i}]") for i in range(1030))

GROUNDING = {
    "backbone": {"channels": 4, "depths": (1, 1), "heads": (1, 2), "backbone_stages": (1,)},
    "text": {"channels": 8, "depth": 1, "heads": 2, "hidden": 8, "vocabulary": 1030},
    **{"channels": 32, "queries": 6, "levels": 2, "longest_text": 32, "size": (48, 80)},
    **{"encoder_depth": 1, "encoder_heads": 4, "encoder_hidden": 8, "encoder_points": 1},
    **{"decoder_depth": 1, "decoder_heads": 2, "decoder_hidden": 8, "decoder_points": 1},
    "tokenizer": VOCABULARY,
}
RF = {
    "backbone": {"channels": 8, "depth": 2, "heads": 2, "patch_size": 2, "image_size": 8},
    **{"labels": ("cat", "dog", "a/b"), "channels": 8, "queries": 5, "groups": 2, "depth": 1},
    **{"heads": 2, "deformable_heads": 2, "points": 1, "hidden": 8, "projector_blocks": 1},
    **{"stages": (1, 2), "windows": 2, "whole_blocks": (1,)},
}


@functools.cache
def small(kind):
    """No weight is 0, so that every one of them counts."""
    settings, rng = {GroundingDino: GROUNDING, RfDetr: RF}[kind], np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: kind.init(jax.random.key(0), **settings))
    return jax.tree.map(lambda x: np.float32(rng.standard_normal(x.shape) / 3), shapes)


def targets(counts, classes, slots=4):
    """Padded boxes, labels and their mask. The padding holds rubbish."""
    rng, valid = np.random.default_rng(1), np.arange(slots) < np.array(counts)[:, None]
    boxes = rng.uniform((0.2, 0.2, 0.1, 0.1), (0.8, 0.8, 0.4, 0.4), (*valid.shape, 4)).astype("f4")
    labels = rng.integers(0, classes, valid.shape)
    return np.where(valid[..., None], boxes, np.nan), np.where(valid, labels, 99), valid
