"""The upsampler."""

import os
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxops import ops
from jaxops._core import options
from jaxops._core.pytree import Fixed, pytree, static
from jaxops._core.selection import Implementation, scope
from jaxops._core.signature import FLOAT_NAMES, as_typed
from jaxops.checkpoint import _tensors
from jaxops.models.naf import _weights
from jaxops.models.naf._encoder import NORM_GROUPS, GuideLayer
from jaxops.nn._resize import bilinear
from jaxops.ops._neighborhood import Border, window_options

Size: TypeAlias = int | tuple[int, int] | None


@pytree
class NafGuide:
    """An image, encoded for one output size. It serves any number of feature maps and points."""

    queries: Float[Array, "*b H W c"]

    @property
    def size(self) -> tuple[int, int]:
        return self.queries.shape[-3], self.queries.shape[-2]


Image: TypeAlias = Float[Array, "*b h w 3"] | NafGuide


@pytree
class Naf:
    """Enlarges any backbone's features, with weights that follow from the image alone."""

    branches: tuple[tuple[GuideLayer, ...], ...]
    periods: Fixed = static()  # Of the rotary embedding.
    kernel_size: int = static(default=9)
    border: Border = static(default="shift")
    attention_heads: int | None = static(default=None)  # Where they are not the rotary heads.

    @classmethod
    def init(
        cls,
        key: Array,
        *,
        channels: int = 256,
        heads: int = 4,
        blocks: int = 2,
        kernel_size: int = 9,
        border: Border = "shift",
        attention_heads: int | None = None,
    ) -> Self:
        """Makes a model with random weights. The defaults are the released model's sizes.

        Args:
          channels: Of the queries, half from each branch. A multiple of 16, and of `4 * heads`.
          heads: Of the rotary embedding and, unless `attention_heads` is given, of the attention.
          blocks: In each branch, of two convolutions each.
          kernel_size, border: See `ops.neighborhood_upsample`.
        """
        kernel_size = window_options("Naf", kernel_size, border)["kernel_size"]
        channels, heads = (
            options.integer("Naf", *x, 1) for x in (("channels", channels), ("heads", heads))
        )
        if channels % (2 * NORM_GROUPS) or channels % (4 * heads):
            raise ValueError(
                f"Naf: `channels` must be a multiple of 16 and of {4 * heads}, got {channels}."
            )
        width, count = channels // 2, channels // (4 * heads)
        keys = jax.random.split(key, (2, 1 + 2 * options.integer("Naf", "blocks", blocks, 0)))
        branches = tuple(
            tuple(
                GuideLayer.init(k, side, width if i else 3, width, i > 0) for i, k in enumerate(own)
            )
            for own, side in zip(keys, _weights.BRANCHES.values(), strict=True)
        )
        periods = Fixed.of((100 ** (np.arange(count) / count)).astype(np.float32))
        own = heads if attention_heads is None else attention_heads
        own = options.divisor("Naf", "heads", own, channels)
        return cls(branches, periods, kernel_size, border, None if own == heads else own)

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords with which `init` makes a model of this form."""
        sizes = {"channels": self._channels, "heads": self._rotary_heads}
        options = {x: getattr(self, x) for x in ("kernel_size", "border", "attention_heads")}
        return sizes | {"blocks": len(self.branches[0]) // 2} | options

    @classmethod
    def from_pretrained(
        cls, path: str | os.PathLike, *, kernel_size: int | None = None, heads: int | None = None
    ) -> Self:
        """Loads a file in the official layout: safetensors, or a `.pth` with the `torch` extra.

        An official file does not say how its model attends, so for any but the released model,
        pass what it was trained with. A file from `save` holds both options.

        Args:
          kernel_size: The window's side. 9 unless given or in the file.
          heads: Of the attention, which the official code calls `heads_attn`. Unless given or in
            the file, those of the rotary embedding, which follow from the tensors.
        """
        tensors, settings = _weights.read(Path(path).expanduser())
        given = {"kernel_size": kernel_size, "attention_heads": heads}
        settings |= {name: value for name, value in given.items() if value is not None}
        shapes = _tensors.blank_for(str(path), cls.init, **settings)
        return _tensors.load(shapes, _weights.TABLE, tensors, str(path), (_weights.ROOT,))

    def save(self, path: str | os.PathLike) -> None:
        """Writes safetensors that `from_pretrained` reads."""
        _weights.write(Path(path).expanduser(), self)

    @property
    def _channels(self) -> int:
        return 2 * self.branches[0][0].convolution.kernel.shape[-1]

    @property
    def _rotary_heads(self) -> int:
        return self._channels // (4 * self.periods.shape[-1])

    @property
    def heads(self) -> int:
        """Of the attention."""
        return self.attention_heads or self._rotary_heads

    def encode(
        self, image: Image, size: Size = None, *, implementation: Implementation = None
    ) -> NafGuide:
        """Encodes the guide, which is most of the work, in the image's dtype.

        Args:
          image: Floats. The released model was trained with ImageNet's mean and deviation.
          size: The (height, width) of the result; the image's unless given.
        """
        size = None if size is None else options.pair("Naf", "size", size, 1)
        if isinstance(image, NafGuide):
            if size not in (None, image.size):
                raise ValueError(f"Naf: the guide was encoded for `size` {image.size}, not {size}.")
            return image
        shape = as_typed("Naf", "image", image, FLOAT_NAMES).shape
        if len(shape) < 3 or shape[-1] != 3 or min(shape[-3:-1]) < 2:
            raise ValueError(f"Naf: `image` must be [*b, h, w, 3], at least 2 by 2; got {shape}.")
        with scope(implementation):
            return _encode(self, image, size or shape[-3:-1])

    def upsample(
        self,
        image: Image,
        features: Float[Array, "*b y x c"],
        size: Size = None,
        *,
        implementation: Implementation = None,
    ) -> Float[Array, "*b H W c"]:
        """The features at `size`, in their dtype. `image` may come from `encode`."""
        with scope(implementation):
            return _attend(self, self._guide(image, features, size), features, None)

    def sample(
        self,
        image: Image,
        features: Float[Array, "*b y x c"],
        uv: Float[Array, "*b n 2"],
        size: Size = None,
        *,
        implementation: Implementation = None,
    ) -> Float[Array, "*b n c"]:
        """Bilinear samples of what `upsample` gives, at (x, y) in [0, 1], without making it."""
        uv = as_typed("Naf", "uv", uv, FLOAT_NAMES)
        with scope(implementation):
            return _attend(self, self._guide(image, features, size), features, uv)

    def _guide(self, image: Image, features: Any, size: Size) -> NafGuide:
        shape = as_typed("Naf", "features", features, FLOAT_NAMES).shape
        guide = self.encode(image, size)
        batch, least = guide.queries.shape[:-3], self.kernel_size if self.border == "shift" else 1
        sides = zip(shape[-3:-1], guide.size, strict=False)
        if (
            len(shape) < 3
            or shape[:-3] != batch
            or not all(least <= n <= most for n, most in sides)
        ):
            raise ValueError(
                f"Naf: `features` must be [*b, y, x, c] with batch axes {batch}, and a size from "
                f"{(least, least)} to {guide.size}; got {shape}."
            )
        return guide


@partial(jax.jit, static_argnames="size")
def _encode(naf: Naf, image: Array, size: tuple[int, int]) -> NafGuide:
    h, w = image.shape[-3:-1]
    if h > 4 * size[0] or w > 4 * size[1]:
        image = bilinear(image, (min(h, 4 * min(size)), min(w, 4 * min(size))))
    halves = []
    for layers in naf.branches:
        x = image
        for layer in layers:
            x = layer(x)
        halves.append(x if x.shape[-3:-1] == size else ops.adaptive_avg_pool(x, size))
    periods: Any = naf.periods.array
    return NafGuide(ops.rope2d(jnp.concatenate(halves, -1), periods, heads=naf._rotary_heads))


@jax.jit
def _attend(naf: Naf, guide: NafGuide, features: Array, uv: Array | None) -> Array:
    heads, c = naf.heads, features.shape[-1]
    keys = ops.adaptive_avg_pool(guide.queries, (features.shape[-3], features.shape[-2]))
    values = jnp.pad(features, [(0, 0)] * (features.ndim - 1) + [(0, -c % heads)])
    q, k, v = (
        x.astype(features.dtype).reshape(*x.shape[:-1], heads, x.shape[-1] // heads)
        for x in (guide.queries, keys, values)
    )
    window: dict[str, Any] = {"kernel_size": naf.kernel_size, "border": naf.border}
    if uv is None:
        return lax.collapse(ops.neighborhood_upsample(q, k, v, **window), -2)[..., :c]
    return lax.collapse(ops.neighborhood_sample(q, k, v, uv, **window), -2)[..., :c]
