"""Pretrained models, in pure JAX over `jaxops.ops`."""

from jaxops.models._deformable import deformable_layers
from jaxops.models._swin import Swin, SwinOutput
from jaxops.models._window_unet import WindowUNet
from jaxops.models.sam2._model import Sam2
from jaxops.models.sam2._types import EncodedImage, Prompt, Sam2Features, Sam2Masks, Segmentation

__all__ = [
    "EncodedImage",
    "Prompt",
    "Sam2",
    "Sam2Features",
    "Sam2Masks",
    "Segmentation",
    "Swin",
    "SwinOutput",
    "WindowUNet",
    "deformable_layers",
]
