"""Deformable convolution."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.op import Decomposition, Op
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature
from jaxops.ops import _sampler
from jaxops.ops._math import plus
from jaxops.ops._products import multiply
from jaxops.ops._samples import sampling as samples

_OP = "deform_conv2d"
Pair: TypeAlias = tuple[int, int]


def _reference(
    x: Array,
    offsets: Array,
    kernel: Array,
    bias: Array | None,
    mask: Array | None,
    stride: Pair,
    padding: Pair,
    dilation: Pair,
    groups: int,
    factor_dtype: Any,
) -> Array:
    rows, columns, sets, taps, _ = offsets.shape
    inputs, outputs = kernel.shape[2:]
    if x.size == 0:  # Nothing can be gathered from it.
        return plus(jnp.zeros((rows, columns, outputs), x.dtype), bias)
    pixels, within = np.indices((rows, columns, 1, 1)), np.indices(kernel.shape[:2])
    axes = []
    for i in range(2):
        place = pixels[i] * stride[i] - padding[i] + within[i].ravel() * dilation[i]
        axes.append(_sampler.taps_along(place.astype(x.dtype) + offsets[..., 1 - i], x.shape[i]))
    by_set, own = x.reshape(*x.shape[:2], sets, -1), np.arange(sets).reshape(1, 1, -1, 1)
    patches = _sampler.interpolate(lambda y, x: by_set[y, x, own], axes, mask)
    patches = patches.swapaxes(2, 3).reshape(rows * columns, taps, groups, inputs)
    weights = kernel.reshape(taps, inputs, groups, outputs // groups)
    out = multiply(lambda a, b: jnp.einsum("ptgi,tigo->pgo", a, b), patches, weights, factor_dtype)
    return plus(out.reshape(rows, columns, outputs), bias)


def _without_groups(kernel: Array, groups: int, factor_dtype: Any, **others: Any) -> Array:
    """The same op, with a kernel that is zero between the groups."""
    inputs, outputs = kernel.shape[2:]
    joins = np.arange(groups * inputs)[:, None] // inputs == np.arange(outputs) * groups // outputs
    dense = jnp.where(joins[None, None], jnp.concatenate([kernel] * groups, 2), 0)
    return deform_conv2d(kernel=dense, **others)


def _check_sizes(
    sizes: Mapping[str, int], stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> dict[str, int]:
    size, taps, c = (sizes["h"], sizes["w"]), (sizes["kh"], sizes["kw"]), sizes["c"]
    _sampler.check_map("x", size)
    if not 0 < taps[0] * taps[1] == sizes["t"]:
        raise ValueError(
            f"`offsets` must have a pair for each of {taps} taps, but has {sizes['t']}."
        )
    if c % groups or sizes["o"] % groups or sizes["i"] * groups != c:
        raise ValueError(
            f"with {groups} `groups` of the {c} channels of `x`, `kernel` cannot have {sizes['i']} "
            f"inputs and {sizes['o']} outputs."
        )
    if sizes["g"] == 0 or c % sizes["g"]:
        raise ValueError(f"the {sizes['g']} groups of `offsets` must divide the {c} channels.")
    spans = [size[i] + 2 * padding[i] - dilation[i] * (taps[i] - 1) - 1 for i in range(2)]
    if min(spans) < 0:
        raise ValueError(f"`kernel`, of {taps} taps, does not fit the padded map of {size}.")
    wanted, given = (spans[0] // stride[0] + 1, spans[1] // stride[1] + 1), (sizes["y"], sizes["x"])
    if wanted != given:
        raise ValueError(f"`offsets` must have the result's size, {wanted}, but has {given}.")
    _sampler.check_map("offsets", given)
    return {}


_deform_conv2d = define_op(
    Op(
        _OP,
        Signature(
            {
                "x": "*b h w c",
                "offsets": "*b y x g t 2",
                "kernel": "kh kw i o",
                "bias": "o",
                "mask": "*b y x g t",
            },
            "*b y x o",
            optional=("bias", "mask"),
            derive=_check_sizes,
        ),
        _reference,
        samples.DEFORM_CONV,
        Decomposition(_without_groups, lambda groups, **_: groups > 1),
        gpu_gain="since it stores no patches, and its gradient is deterministic",
        multiplies=True,
        gpu_factors=("kernel",),
    )
)


def deform_conv2d(
    x: Float[Array, "*b h w c"],
    offsets: Float[Array, "*b y x g kh*kw 2"],
    kernel: Float[Array, "kh kw c/groups o"],
    bias: Float[Array, "o"] | None = None,
    *,
    mask: Float[Array, "*b y x g kh*kw"] | None = None,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    implementation: Implementation = None,
) -> Float[Array, "*b y x o"]:
    """A convolution whose taps are moved, and sampled bilinearly, as torchvision's is.

    Args:
      offsets: (x, y) in pixels, for each output pixel, each of `g` groups of channels, and each tap
        in row order. A tap with a NaN counts for nothing. Keep them f32, whatever the dtype of `x`.
      mask: Multiplies each tap's sample, as in DCNv2.
      stride, padding, dilation: Each is one number, or (down, across). The map is zero outside.
    """
    most = _sampler.LONGEST_SIDE
    return _deform_conv2d(
        x,
        offsets,
        kernel,
        bias,
        mask,
        stride=options.per_axis(_OP, "stride", stride, 2, 1, most),
        padding=options.per_axis(_OP, "padding", padding, 2, 0, most),
        dilation=options.per_axis(_OP, "dilation", dilation, 2, 1, most),
        groups=options.integer(_OP, "groups", groups, 1),
        implementation=implementation,
    )
