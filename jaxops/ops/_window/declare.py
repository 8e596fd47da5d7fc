"""Declares an op that runs some of a window layer's stages."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.apply import define_op
from jaxops._core.op import Decomposition, Op, Rule
from jaxops._core.samples import Sample, Tag
from jaxops._core.sharding.placement import gathered
from jaxops._core.signature import FP8, Signature, Spec, as_typed, match
from jaxops.ops._fp8 import WITH_FP8, round_to_f16, round_to_fp8
from jaxops.ops._math import halved
from jaxops.ops._products import WITHOUT_MATRIX_UNITS
from jaxops.ops._window import reference
from jaxops.ops._window.layout import FP8_KIND, WIDEST, Layout, Pair, padded


def _dtypes(names: tuple[str, ...], x: Any = None, coarse: Any = None, **sizes: Any) -> dict:
    dtype = (coarse if x is None else x).dtype
    out = jnp.float16 if dtype == FP8 and not sizes["round_output"] else dtype
    made = {"out": out, "merged": dtype} if sizes["merged"] else {"out": out}
    return {name: made[name] for name in names if name in made}


def _for_gpu(
    matrices: Array,
    /,
    is_nvidia: bool,
    allows_tf32: bool,
    kind: int,
    x: Any = None,
    coarse: Any = None,
    **_: Any,
) -> Array:
    """The kernel multiplies the matrices from where they lie, so they are rounded here, once."""
    if kind == FP8_KIND:
        exact = matrices if matrices.dtype == FP8 else round_to_fp8(matrices.astype(jnp.float32))
        return exact.astype(jnp.float16 if is_nvidia else FP8)  # See `Fp8` in ffi/gpu/lines.h.
    matrices = matrices.astype((coarse if x is None else x).dtype)
    if not (is_nvidia and allows_tf32 and matrices.dtype == jnp.float32):
        return matrices
    chunks = lax.reduce_precision(matrices, 8, 10).reshape(*matrices.shape[:-1], 4, 2, 4)
    return chunks.swapaxes(-3, -2).reshape(matrices.shape)  # See `GlobalLines`.


def _lacks_matrix_units(kind: int, dtype: Any, **facts: Any) -> bool:
    return WITHOUT_MATRIX_UNITS.when(dtype=FP8 if kind == FP8_KIND else dtype, **facts)


def _sizes(sizes: Mapping[str, int], **options: Any) -> dict[str, int]:
    h, w = (sizes["h"], sizes["w"]) if "h" in sizes else (2 * sizes["y"], 2 * sizes["x"])
    half = {"y": h // 2, "x": w // 2}
    if options["low"] or options["merged"] or options["pools"]:
        half = halved("x", h, w)
    if (sizes.get("y", h // 2), sizes.get("x", w // 2)) != (half["y"], half["x"]):
        raise ValueError(
            f"the coarse map must be half the size of the fine one, {(h // 2, w // 2)}, "
            f"got {(sizes['y'], sizes['x'])}."
        )
    cell = 1 + options["pools"]
    widths = {"o": options["outputs"], "m": options["merged"]}
    return half | widths | {"rows": h // cell, "columns": w // cell}


def _with_zero_padding(matrices: Any, vectors: Any, **arguments: Any) -> dict[str, Any]:
    """The kernels multiply by the padding of packed weights too."""
    layout = Layout(**{each.name: arguments[each.name] for each in fields(Layout)})
    ones = jnp.ones(matrices.shape[-2:]), jnp.ones(vectors.shape[-1:])
    in_matrices, in_vectors = jax.jit(lambda *xs: layout.pack(layout.unpack(*xs)))(*ones)
    return {
        "matrices": jnp.where(in_matrices > 0, matrices, 0),
        "vectors": jnp.where(in_vectors > 0, vectors, 0),
    }


def declare(
    name: str,
    inputs: Mapping[str, str],
    outputs: tuple[str, ...],
    samples: Mapping[Tag, Sequence[Sample]],
    optional: tuple[str, ...] = (),
    decomposition: Decomposition | None = None,
    rules: Sequence[Rule] = (),
    gpu_gain: str = "",
) -> Callable[..., Any]:
    """The op takes `inputs`, then the packed matrices and vectors, and a `Layout`'s options."""
    axes = {"out": "*b rows columns o", "merged": "*b y x m"}
    signature = Signature(
        {**inputs, "matrices": "lines 32", "vectors": "values"},
        {output: axes[output] for output in outputs},
        optional,
        dtypes={"offset": ("int32",)} | dict.fromkeys(("x", "coarse", "matrices"), WITH_FP8),
        same_dtype=("x", "coarse"),
        derive=_sizes,
        result_dtypes=partial(_dtypes, outputs),
    )
    return define_op(
        Op(
            name,
            signature,
            reference.layer,
            samples,
            decomposition,
            [replace(WITHOUT_MATRIX_UNITS, when=_lacks_matrix_units), *rules],
            gpu_gain,
            multiplies=True,
            gpu_factors=("matrices",),
            prepare_gpu_factor=_for_gpu,
            is_coded=lambda kind, **_: kind == FP8_KIND,
            make_valid=_with_zero_padding,
        )
    )


def check(op: str, **given: tuple[Any, str]) -> dict[str, int]:
    """Checks arrays against their axes, and returns the sizes. One that is `None` is left out."""
    arrays = {n: as_typed(op, n, x, WITH_FP8) for n, (x, _) in given.items() if x is not None}
    specs = {name: Spec.parse(axes) for name, (_, axes) in given.items()}
    sizes = match(op, specs, arrays)[1]
    for name, x in arrays.items():
        if specs[name].is_weight and not all(0 < size <= WIDEST for size in x.shape):
            raise ValueError(f"{op}: `{name}` is empty or too large, with shape {x.shape}.")
    return sizes


@partial(jax.jit, static_argnums=(0, 1), inline=True)
def pack(
    layout: Layout, dtype: Any, pairs: Mapping[str, Pair], table: Array | None = None
) -> tuple[Array, Array, Array | None]:
    """Matrices in `dtype`, or in their own if that is `None`; vectors; and the table."""
    layers = layout.layers()
    dtypes = {pairs[name][0].dtype for name in layers}
    is_double = any(x.dtype == jnp.float64 for x in jax.tree.leaves((pairs, table)))
    wide = jnp.float64 if is_double else jnp.float32
    pairs, table = jax.tree.map(lambda x: x.astype(wide), gathered((pairs, table)))
    matrices, vectors = layout.pack(pairs)
    if table is not None:
        margin = (0, padded(layout.window**2, 16) - layout.window**2)
        table = jnp.pad(table, [(0, 0), margin, margin])
    if layout.kind == FP8_KIND:
        matrices = round_to_fp8(matrices)
        vectors, table = jax.tree.map(round_to_f16, (vectors, table))
        dtypes = dtypes if dtypes == {FP8} else {wide}
    own = dtypes.pop() if len(dtypes) == 1 else wide
    return matrices.astype(own if dtype is None else dtype), vectors, table
