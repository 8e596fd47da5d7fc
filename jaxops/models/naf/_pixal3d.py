"""Pixal3D's conditioning: an image's features where voxels project."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from jaxops import ops
from jaxops._core import options
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import FLOAT_NAMES, as_array, as_typed
from jaxops.models.naf._model import Image, Naf, NafGuide, Size


def _is_in_degrees(fov: Any) -> Any:
    """Every angle in radians is under pi, and no camera for a whole object is that narrow."""
    return (fov > np.pi) & (fov < 180)


def project_voxels(
    voxels: Int[Array, "*b n 3"],
    resolution: int,
    image_side: int,
    *,
    fov: ArrayLike = 49.13,
    mesh_scale: ArrayLike = 1.0,
    distance: ArrayLike | None = None,
) -> Float[Array, "*b n 2"]:
    """Where Pixal3D's camera sees voxels, as `uv` in f32. It is on the +z axis, with y up.

    The camera's three numbers may be traced, and may have the voxels' batch axes.

    Args:
      voxels: Indices (x, y, z) in a grid of side `resolution`, which spans `1 / mesh_scale`.
      image_side: Of the square image, in pixels. Pixal3D moves every point by half of one.
      fov: The field of view in degrees, above pi and below 180. A traced one that is not gives NaN.
      distance: From the grid's centre. Unless given, the grid's middle plane fills the image.
    """
    op = "project_voxels"
    shape = as_array(op, "voxels", voxels).shape
    if len(shape) < 2 or shape[-1] != 3:
        raise ValueError(f"{op}: `voxels` must be [*b, n, 3], got {shape}.")
    last = options.integer(op, "resolution", resolution, 2) - 1
    centre = 0.5 + 0.5 / options.integer(op, "image_side", image_side, 1)

    def per_item(name: str, value: ArrayLike) -> Array:
        value = jnp.asarray(value, "f4")
        if value.shape not in ((), shape[:-2]):
            raise ValueError(
                f"{op}: `{name}` must be of shape () or {shape[:-2]}, got {value.shape}."
            )
        return jnp.broadcast_to(value, shape[:-2])[..., None]

    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(fov))
    if not is_traced and not _is_in_degrees(np.asarray(fov)).all():
        raise ValueError(
            f"{op}: `fov` must be in degrees, above pi and below 180; got {fov}. Convert radians "
            "with `np.degrees`."
        )
    degrees, scale = per_item("fov", fov), per_item("mesh_scale", mesh_scale)
    focal = jnp.where(_is_in_degrees(degrees), 0.5 / jnp.tan(jnp.radians(degrees) / 2), jnp.nan)
    x, y, z = ((jnp.asarray(voxels[..., i], "f4") / last - 0.5) / scale for i in range(3))
    depth = (focal / scale if distance is None else per_item("distance", distance)) - z + 1e-8
    return jnp.stack([centre + focal * x / depth, centre - focal * y / depth], -1)


def pixal3d_conditioning(
    naf: Naf,
    image: Image,
    features: Float[Array, "*b y x c"],
    voxels: Int[Array, "*b n 3"],
    resolution: int,
    size: Size = None,
    *,
    image_side: int | None = None,
    fov: ArrayLike = 49.13,
    mesh_scale: ArrayLike = 1.0,
    distance: ArrayLike | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b n 2*c"]:
    """Each voxel's bilinear sample of `features`, and then its NAF sample.

    Voxels out of the frame are clamped to it, and occlusion is ignored.

    Args:
      image: Square, and in [0, 1]: Pixal3D does not normalise it. It may come from `naf.encode`.
      features: Used as given. Pixal3D's have had a layer norm with no scale or bias.
      size: Of NAF's fine map; the image's unless given.
      image_side: Needed only with an encoded image. It and the rest are `project_voxels`'s.
    """
    op = "pixal3d_conditioning"
    if not isinstance(image, NafGuide):
        shape = as_typed(op, "image", image, FLOAT_NAMES).shape
        if len(shape) < 3 or shape[-3] != shape[-2]:
            raise ValueError(f"{op}: `image` must be square, as [*b, side, side, 3]; got {shape}.")
        image_side = shape[-2] if image_side is None else image_side
    if image_side is None:
        raise ValueError(f"{op}: pass `image_side` with an encoded image, which does not know it.")
    uv = project_voxels(
        voxels, resolution, image_side, fov=fov, mesh_scale=mesh_scale, distance=distance
    )
    with scope(implementation):
        fine = naf.sample(image, features, uv, size)
        coarse = ops.grid_sample(features, 2 * uv - 1, padding_mode="border")
    coarse = jnp.where(jnp.isnan(uv).any(-1, keepdims=True), jnp.nan, coarse)  # As NAF's sample is.
    return jnp.concatenate([coarse, fine], -1)
