"""Reading and drawing pictures. Needs the `image` extra."""

from jaxops.media._draw import overlay
from jaxops.media._read import read_image

__all__ = ["overlay", "read_image"]
