"""Reading and drawing pictures. Needs the `image` extra."""

from jaxops.media._draw import feature_pictures, overlay
from jaxops.media._read import read_image

__all__ = ["feature_pictures", "overlay", "read_image"]
