"""`jaxops.save` and `jaxops.load`."""

import os
from pathlib import Path
from typing import Any

from jaxops import nn
from jaxops.checkpoint import _trees
from jaxops.models import _dinov2, _swin, _window_unet
from jaxops.models.naf._encoder import GuideLayer
from jaxops.models.naf._model import Naf
from jaxops.models.sam2 import _decoder, _encoder, _memory, _prompt_encoder, _video
from jaxops.models.sam2._model import Sam2
from jaxops.nn import _layers

# The names of these classes and of their fields are in users' files. Renaming one, or adding a
# field with no default, needs a new format version and a migration.
_STORED = (
    *(_layers.Conv2d, _layers.LayerNorm, _layers.Linear, _layers.Mlp, _layers.MultiHeadAttention),
    *(nn.DeformableAttention, nn.DeformableDecoderLayer, nn.DeformableEncoderLayer),
    *(nn.WindowBlock, _window_unet.WindowUNet, _swin.Swin, _swin.SwinMerge),
    *(_dinov2.Dinov2, _dinov2.Dinov2Block, Naf, GuideLayer),
    *(Sam2, _encoder.ImageEncoder, _encoder.HieraBlock, _encoder.Stem),
    *(_prompt_encoder.PromptEncoder, _prompt_encoder.FourierFeatures),
    *(_decoder.MaskDecoder, _decoder.Attention, _decoder.TwoWayLayer, _decoder.Upscale),
    *(_video.VideoParts, _memory.MemoryAttention, _memory.MemoryLayer),
    *(_memory.MemoryEncoder, _memory.ConvNextBlock),
)
KINDS = {kind.__name__: kind for kind in _STORED}


def save(path: str | os.PathLike, model: Any) -> None:
    """Writes a safetensors file for `load`, whole or not at all.

    Args:
      model: A model, a block, an array, a number or a string, or tuples, lists and dicts of those.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"save: the path comes first, but got a {type(path).__name__}.")
    _trees.write(Path(path).expanduser(), model, KINDS)


def load(path: str | os.PathLike) -> Any:
    """What was given to `save`, with its arrays on the default device. No code in it is run."""
    return _trees.read(Path(path).expanduser(), KINDS)
