"""Reading and drawing pictures, with the `image` extra, and reading video, with `video`."""

from jaxops.media._draw import feature_pictures, overlay
from jaxops.media._frames import read_frames
from jaxops.media._read import read_image

__all__ = ["feature_pictures", "overlay", "read_frames", "read_image"]
