"""Pretrained models, in pure JAX over `jaxops.ops`."""

from jaxops.models._deformable import deformable_layers
from jaxops.models._dinov2 import Dinov2
from jaxops.models._dinov3 import Dinov3
from jaxops.models._swin import Swin, SwinOutput
from jaxops.models._vit import Dinov2Output
from jaxops.models._window_unet import WindowUNet
from jaxops.models.detection._grounding_dino import GroundingDino
from jaxops.models.detection._loss import detection_loss
from jaxops.models.detection._rf_detr import RfDetr
from jaxops.models.detection._types import Detections, DetectorOutput
from jaxops.models.naf._model import Naf, NafGuide
from jaxops.models.naf._pixal3d import pixal3d_conditioning, project_voxels
from jaxops.models.sam2._model import Sam2
from jaxops.models.sam2._prompts import EncodedImage, Prompt, Segmentation
from jaxops.models.sam2._state import TrackState
from jaxops.models.sam2._tracker import Tracker
from jaxops.models.sam2._types import Sam2Features, Sam2Masks

__all__ = [
    "Detections",
    "DetectorOutput",
    "Dinov2",
    "Dinov2Output",
    "Dinov3",
    "EncodedImage",
    "GroundingDino",
    "Naf",
    "NafGuide",
    "Prompt",
    "RfDetr",
    "Sam2",
    "Sam2Features",
    "Sam2Masks",
    "Segmentation",
    "Swin",
    "SwinOutput",
    "TrackState",
    "Tracker",
    "WindowUNet",
    "deformable_layers",
    "detection_loss",
    "pixal3d_conditioning",
    "project_voxels",
]
