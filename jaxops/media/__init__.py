"""Pictures and masks, with the `image` extra, and video, with `video`."""

from jaxops.media._draw import draw_boxes, feature_pictures, overlay
from jaxops.media._frames import read_frames
from jaxops.media._mask import read_mask
from jaxops.media._picture import read_image

__all__ = ["draw_boxes", "feature_pictures", "overlay", "read_frames", "read_image", "read_mask"]
