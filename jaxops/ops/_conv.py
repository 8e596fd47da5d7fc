"""Two-dimensional convolutions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxops._core import options
from jaxops._core.apply import define_op
from jaxops._core.broadcast import added, widened
from jaxops._core.op import Decomposition, Op, Rule
from jaxops._core.selection import Implementation
from jaxops._core.signature import Signature, as_array
from jaxops.ops._dilation import by_phases
from jaxops.ops._math import Activation, activate, activation_code, map_sizes, normalize, plus
from jaxops.ops._norm import layer_norm
from jaxops.ops._products import multiply
from jaxops.ops._samples import conv as samples

Pair: TypeAlias = int | tuple[int, int]
Padding: TypeAlias = int | tuple[Pair, Pair] | Literal["SAME", "VALID"]


def _geometry(op: str, size: tuple, taps: tuple, stride: Pair, padding: Padding) -> dict[str, int]:
    """The strides and margins, for an image of `size` and a kernel that spans `taps`."""
    strides = options.pair(op, "stride", stride, 1)
    margins: Any = padding, padding
    if isinstance(padding, str):
        if padding not in ("SAME", "VALID"):
            raise ValueError(
                f'{op}: `padding` must be "SAME", "VALID" or numbers, got {padding!r}.'
            )
        has_maps = len(size) == len(taps) == 2  # Or else the signature names the fault.
        margins = lax.padtype_to_pads(size, taps, strides, padding) if has_maps else (0, 0)
    elif isinstance(padding, tuple | list):
        margins = options.two(op, "padding", padding)
    rows, columns = (options.pair(op, "padding", each, 0) for each in margins)
    names = ("stride_y", "stride_x", "top", "bottom", "left", "right")
    return dict(zip(names, (*strides, *rows, *columns), strict=True))


def _dilation(o: Mapping[str, int]) -> tuple[int, int]:
    return o.get("dilation_y", 1), o.get("dilation_x", 1)


def _spans(taps: tuple, dilation: tuple[int, int]) -> tuple[int, ...]:
    """How many pixels a dilated kernel spans along each axis."""
    return tuple(max((n - 1) * d + 1, 0) for n, d in zip(taps, dilation, strict=False))


def _output_size(h: int, w: int, sizes: Mapping[str, int], o: Mapping[str, int]) -> dict[str, int]:
    padded = o["top"] + h + o["bottom"], o["left"] + w + o["right"]
    taps = _spans((sizes["i"], sizes["j"]), _dilation(o))
    if not (1 <= taps[0] <= padded[0] and 1 <= taps[1] <= padded[1]):
        got = f"{taps}" if _dilation(o) == (1, 1) else f"{taps} with its `dilation`"
        raise ValueError(f"`kernel` must be from (1, 1) to the padded size {padded}, got {got}.")
    return {
        "y": (padded[0] - taps[0]) // o["stride_y"] + 1,
        "x": (padded[1] - taps[1]) // o["stride_x"] + 1,
    }


def _is_one_accelerator() -> bool:
    """Elsewhere a grouped convolution's gradients go tap by tap, or XLA would gather the batch."""
    return jax.device_count() == 1 and jax.default_backend() != "cpu"


def _would_go_by_taps(x: Any, kernel: Any, groups: int, is_differentiated: bool, **_: Any) -> bool:
    is_depthwise = groups == x.shape[-1] == kernel.shape[-1]
    return is_depthwise and is_differentiated and not _is_one_accelerator()


def _convolve(x: Array, kernel: Array, groups: int, o: Mapping[str, int]) -> Array:
    margins = [(o["top"], o["bottom"]), (o["left"], o["right"])]
    sy, sx, (dy, dx) = o["stride_y"], o["stride_x"], _dilation(o)
    kh, kw, inputs, outputs = kernel.shape
    h, w = _output_size(x.shape[0], x.shape[1], {"i": kh, "j": kw}, o).values()

    def direct(x: Array, kernel: Array) -> Array:
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(
            x[None], kernel, (sy, sx), margins, None, (dy, dx), layout, feature_group_count=groups
        )[0]

    def by_taps(x: Array, kernel: Array) -> Array:
        x = jnp.pad(x, [*margins, (0, 0)])
        x = x.reshape(*x.shape[:2], groups, inputs)
        kernel = kernel.reshape(kh, kw, inputs, groups, outputs // groups)

        @partial(jax.checkpoint, prevent_cse=False)  # Or a gradient would keep every tap's input.
        def term(tap: Array) -> Array:
            i, j = tap // kw, tap % kw
            rows = lax.dynamic_slice_in_dim(x, i * dy, (h - 1) * sy + 1)[::sy]
            inputs = lax.dynamic_slice_in_dim(rows, j * dx, (w - 1) * sx + 1, 1)[:, ::sx]
            return jnp.einsum("yxgc,cgo->yxgo", inputs, kernel[i, j])

        taps = jnp.arange(kh * kw)
        total, _ = lax.scan(lambda sum_, tap: (sum_ + term(tap), None), term(taps[0]), taps[1:])
        return total.reshape(h, w, outputs)

    if x.size == 0 or kernel.size == 0:  # XLA refuses some empty convolutions.
        return by_taps(x, kernel)
    if groups == 1 or _is_one_accelerator():
        return direct(x, kernel)
    grouped = jax.custom_jvp(direct)
    grouped.defjvp(lambda xs, tangents: (direct(*xs), jax.jvp(by_taps, xs, tangents)[1]))
    return grouped(x, kernel)


def _group_norm(x: Array, scale: Array, bias: Array | None, groups: int, eps: float) -> Array:
    h, w, c = x.shape
    standardize = partial(normalize, scale=jnp.ones((), x.dtype), bias=None, eps=eps)
    x = jax.vmap(standardize, 2, 2)(x.reshape(h, w, groups, c // groups)).reshape(x.shape)
    return plus(x * scale[None, None], bias)


def _group_norm_by_ops(x: Array, scale: Array, bias: Array, groups: int, eps: float) -> Array:
    """Each group is a row for `layer_norm`, and the scale a depthwise convolution."""
    h, w, c = x.shape
    rows = jnp.moveaxis(x.reshape(h * w, groups, c // groups), 1, 0)
    ones = jnp.ones(x.size // groups, x.dtype)
    rows = layer_norm(rows.reshape(groups, -1), ones, 0 * ones, eps=eps).reshape(rows.shape)
    normalized = jnp.moveaxis(rows, 0, 1).reshape(x.shape)
    return conv2d(normalized, scale[None, None, None], bias, groups=c)


def _around(
    group_norm: Callable[..., Array],
    convolve: Callable[..., Array],
    x: Array,
    kernel: Array,
    bias: Array | None,
    norm_scale: Any,
    norm_bias: Any,
    **o: Any,
) -> Array:
    """`conv2d`, from a bare convolution with a bias."""
    x = widened(x)
    if norm_scale is not None and x.size:
        scale, shift = jax.tree.map(lambda y: y.astype(x.dtype), (norm_scale, norm_bias))
        x = group_norm(x, scale, shift, o["norm_groups"], o["eps"])
    x = activate(x, o["pre_activation"])
    if o["reflect"]:
        x = jnp.pad(x, [(o["top"], o["bottom"]), (o["left"], o["right"]), (0, 0)], "reflect")
        o |= dict.fromkeys(("top", "bottom", "left", "right"), 0)
    return activate(widened(convolve(x, kernel, bias, o["groups"], o)), o["activation"])


def _by_reference(x: Array, kernel: Array, bias: Any, groups: int, o: Mapping[str, Any]) -> Array:
    product = partial(_convolve, groups=groups, o=o)
    return plus(multiply(product, x, kernel, o["factor_dtype"]), bias)


def _by_op(x: Array, kernel: Array, bias: Any, groups: int, o: Mapping[str, Any]) -> Array:
    stride = o["stride_y"], o["stride_x"]
    padding = (o["top"], o["bottom"]), (o["left"], o["right"])
    convolve = partial(conv2d, kernel=kernel, bias=bias, groups=groups)
    if _dilation(o) == (1, 1):
        return convolve(x, stride=stride, padding=padding)
    return by_phases(convolve, jnp.pad(x, [*padding, (0, 0)]), kernel.shape, stride, _dilation(o))


def _has_parts(norm_scale: Any = None, **o: Any) -> bool:
    is_fused = any(o[key] for key in ("pre_activation", "reflect", "activation"))
    return is_fused or norm_scale is not None or _dilation(o) != (1, 1)


def _around_bare_op(**arguments: Any) -> Array:
    def convolve(x: Array, *rest: Any) -> Array:
        return _by_op(x.astype(arguments["factor_dtype"]), *rest)

    return _around(_group_norm_by_ops, convolve, **arguments)


def _conv2d_sizes(sizes: Mapping[str, int], groups: int, **geometry: int) -> dict[str, int]:
    if sizes["c"] % groups or sizes["o"] % groups:
        raise ValueError(
            f"`groups` must divide the {sizes['c']} channels of `x` and the {sizes['o']} outputs "
            f"of `kernel`, got {groups}."
        )
    if sizes["g"] * groups != sizes["c"]:
        raise ValueError(
            f"`kernel` must take {sizes['c'] // groups} channels, for the {sizes['c']} of `x` in "
            f"{groups} group(s), but takes {sizes['g']}. Its layout is [kh, kw, in / groups, out]."
        )
    if sizes["c"] % geometry["norm_groups"]:
        raise ValueError(
            f"`norm_groups` must divide the {sizes['c']} channels of `x`, "
            f"got {geometry['norm_groups']}."
        )
    size = sizes["h"], sizes["w"]
    margins = max(geometry["top"], geometry["bottom"]), max(geometry["left"], geometry["right"])
    if geometry["reflect"] and (margins[0] >= size[0] or margins[1] >= size[1]):
        raise ValueError(
            f"to reflect, `padding` must be below the size of `x`, {size}; got {margins}."
        )
    return _output_size(*size, sizes, geometry)


_conv2d = define_op(
    Op(
        "conv2d",
        Signature(
            {
                "x": "*b h w c",
                "kernel": "i j g o",
                "bias": "o",
                "norm_scale": "c",
                "norm_bias": "c",
            },
            "*b y x o",
            optional=("bias", "norm_scale", "norm_bias"),
            derive=_conv2d_sizes,
        ),
        partial(_around, _group_norm, _by_reference),
        samples.CONV2D,
        Decomposition(_around_bare_op, _has_parts, is_per_item=True),
        rules=[
            Rule(
                "gpu",
                "for every other call, since the vendor's library is tuned for it",
                lambda **call: not _would_go_by_taps(**call),
            )
        ],
        gpu_gain="for a depthwise gradient where there are several devices, since plain JAX then "
        "reads the map once for each tap to keep a batch sharded",
        multiplies=True,
        gpu_factors=("kernel",),
    )
)


def _embed_patches(
    convolve: Callable[..., Array],
    pixels: Array,
    kernel: Array,
    bias: Array | None,
    position: Array | None,
    planar: bool,
    **geometry: Any,
) -> Array:
    pixels = jnp.moveaxis(pixels, -3, -1) if planar else pixels
    return added(convolve(pixels, kernel, bias, 1, geometry), position)


def _patch_embed_sizes(sizes: Mapping[str, int], planar: bool, **geometry: Any) -> dict[str, int]:
    h, w, c = map_sizes(sizes, planar)
    if c != sizes["g"]:
        raise ValueError(
            f"`kernel` takes {sizes['g']} channels but `pixels` has {c}, read as "
            f"{'[c, h, w]' if planar else '[h, w, c]'} because `planar` is {planar}."
        )
    size = _output_size(h, w, sizes, geometry)
    if "y" in sizes and (sizes["y"], sizes["x"]) != (size["y"], size["x"]):
        raise ValueError(
            f"`position` must be of the output's size {(size['y'], size['x'])}, "
            f"got {(sizes['y'], sizes['x'])}."
        )
    return size


_patch_embed = define_op(
    Op(
        "patch_embed",
        Signature(
            {"pixels": "*b h w c", "kernel": "i j g o", "bias": "o", "position": "*#b y x o"},
            "*b y x o",
            optional=("bias", "position"),
            derive=_patch_embed_sizes,
        ),
        partial(_embed_patches, _by_reference),
        samples.PATCH_EMBED,
        Decomposition(partial(_embed_patches, _by_op)),
        multiplies=True,
        gpu_factors=("kernel",),
    )
)


def conv2d(
    x: Float[Array, "*b h w c"],
    kernel: Float[Array, "kh kw c/groups o"],
    bias: Float[Array, "o"] | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: Activation = None,
    padding_mode: Literal["zeros", "reflect"] = "zeros",
    norm: tuple[Float[Array, "c"], Float[Array, "c"] | None] | None = None,
    norm_groups: int = 1,
    eps: float = 1e-5,
    pre_activation: Activation = None,
    implementation: Implementation = None,
) -> Float[Array, "*b y x o"]:
    """Cross-correlates `x` with `kernel`, as the convolution layers of Flax and PyTorch do.

    Args:
      stride: One number, or (rows, columns).
      padding: On every side: one number, (rows, columns), or ((top, bottom), (left, right)).
        "VALID" is none. "SAME" gives `ceil(size / stride)` outputs, as in Flax.
      dilation: The distance between the kernel's taps: one number, or (rows, columns).
      groups: Output `o` reads only group `o // (outputs / groups)`; `groups = c` is depthwise.
      activation: Applied after the bias; see `linear`.
      padding_mode: With "reflect", index -1 reads index 1. It must be smaller than the image.
      norm: The (scale, bias) of a group norm of `x`. Each of `norm_groups` runs of channels is
        normalised over the whole image, with `eps` added to its variance.
      pre_activation: Applied after that norm, and before the padding.
    """
    if not isinstance(padding_mode, str) or padding_mode not in ("zeros", "reflect"):
        raise ValueError(
            f'conv2d: `padding_mode` must be "zeros" or "reflect", got {padding_mode!r}.'
        )
    scale, shift = (None, None) if norm is None else options.two("conv2d", "norm", norm)
    spacing = options.pair("conv2d", "dilation", dilation, 1)
    size = as_array("conv2d", "x", x).shape[-3:-1]
    taps = _spans(as_array("conv2d", "kernel", kernel).shape[:2], spacing)
    return _conv2d(
        x,
        kernel,
        bias,
        None if norm is None else as_array("conv2d", "norm_scale", scale),
        shift,
        reflect=padding_mode == "reflect",
        norm_groups=options.integer("conv2d", "norm_groups", norm_groups, 1),
        eps=options.real("conv2d", "eps", eps, 0),
        pre_activation=activation_code("conv2d", pre_activation, "pre_activation"),
        groups=options.integer("conv2d", "groups", groups, 1),
        activation=activation_code("conv2d", activation),
        dilation_y=spacing[0],
        dilation_x=spacing[1],
        **_geometry("conv2d", size, taps, stride, padding),
        implementation=implementation,
    )


def patch_embed(
    pixels: Float[Array, "*b h w c"],
    kernel: Float[Array, "kh kw c o"],
    bias: Float[Array, "o"] | None = None,
    *,
    stride: Pair = 4,
    padding: Padding = 3,
    planar: bool = False,
    position: Float[Array, "*#b y x o"] | None = None,
    implementation: Implementation = None,
) -> Float[Array, "*b y x o"]:
    """Turns an image into tokens with a strided convolution. The defaults are Hiera's.

    Args:
      stride, padding: As in `conv2d`.
      planar: Whether `pixels` is `[*b, c, h, w]`. The output has its channels last either way.
      position: Added to the tokens.
    """
    planar = options.flag("patch_embed", "planar", planar)
    shape = as_array("patch_embed", "pixels", pixels).shape
    size = shape[-2:] if planar else shape[-3:-1]
    taps = as_array("patch_embed", "kernel", kernel).shape[:2]
    return _patch_embed(
        pixels,
        kernel,
        bias,
        position,
        planar=planar,
        **_geometry("patch_embed", size, taps, stride, padding),
        implementation=implementation,
    )
