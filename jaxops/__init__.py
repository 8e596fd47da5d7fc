"""Fused vision kernels for JAX, and models built from them."""

from jaxops import media, models, nn, ops
from jaxops._core.selection import default_implementation

__all__ = ["default_implementation", "media", "models", "nn", "ops"]
