"""What a window layer computes, in plain JAX. See docs/windows.md."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.broadcast import widened
from jaxops.ops._fp8 import clip, round_to_f16, round_to_fp8
from jaxops.ops._math import ACTIVATIONS, normalize, plus, pool_cells
from jaxops.ops._products import multiply, wide_einsum
from jaxops.ops._window.grid import Grid
from jaxops.ops._window.layout import FP8_KIND, HIERA, L2, SWIN, Layout

MERGE_BOUND = 6.28125


def soft_gate(z: Array) -> Array:
    """The activation of "l2" and "fp8"."""
    c = clip(z, 2.0)
    return z * (0.5 + c * (0.412109375 - 0.0810546875 * jnp.abs(c)))


def l2_exponential(s: Array) -> Array:
    t = clip(s, 21.640625)
    return jnp.exp2(t * (1 - 0.0007119178771972656 * t * t) - 5.05078125)


@jax.custom_jvp
def _linear_exp2(p: Array) -> Array:
    """2^(32 p - 47), exact at whole powers and straight between them. It has the curve's slope."""
    bits = (lax.bitcast_convert_type(p.astype("f4"), "u4") & 0x7FFFFF) << 5
    return lax.bitcast_convert_type(bits + (112 << 23), "f4").astype(p.dtype) + 0 * p


_linear_exp2.defjvps(lambda tangent, out, _: tangent * out * (32 * math.log(2)))


def fp8_exponential(s: Array) -> Array:
    t = clip(round_to_f16(s * 0.017181396484375), 0.55615234375)
    return _linear_exp2(round_to_f16(t * round_to_f16(0.92724609375 - t * t) + 1.375))


def _spread_cells(x: Array) -> Array:
    """`[h, w, 4 c]` as `[2 h, 2 w, c]`."""
    h, w, c = *x.shape[:2], x.shape[2] // 4
    return x.reshape(h, w, 2, 2, c).swapaxes(1, 2).reshape(2 * h, 2 * w, c)


def _gather_cells(x: Array) -> Array:
    h, w, c = x.shape[0] // 2, x.shape[1] // 2, x.shape[2]
    return x.reshape(h, 2, w, 2, c).swapaxes(1, 2).reshape(h, w, 4 * c)


class Stages:
    """The stages of one call, on one map. It takes the op's arguments by name."""

    def __init__(self, x: Any = None, coarse: Any = None, **options: Any) -> None:
        names = ("offset", "branch_scales", "matrices", "vectors", "table", "rounded")
        arrays = {name: options.pop(name, None) for name in names}
        shift, self.rounds_output = options.pop("shift"), options.pop("round_output")
        offset = shift if arrays["offset"] is None else arrays["offset"]
        size = x.shape[:2] if x is not None else tuple(2 * s for s in coarse.shape[:2])
        self.x, self.coarse = x, coarse
        factor_dtype = options.pop("factor_dtype")
        self.layout = layout = Layout(**options)
        # An "fp8" layer rounds its factors itself, and its products not at all.
        self.factor_dtype = arrays["matrices"].dtype if layout.kind == FP8_KIND else factor_dtype
        matrices = arrays["rounded"] or layout.unpack_matrices(arrays["matrices"])
        self.weights = layout.with_vectors(matrices, arrays["vectors"])
        self.grid = Grid(size, layout.window, [layout.grid_offset(i) for i in offset], layout.cell)
        self.scales, self.table, tokens = arrays["branch_scales"], None, layout.window**2
        if arrays["table"] is not None:
            self.table = arrays["table"][:, :tokens, :tokens]

    def fp8(self, x: Array) -> Array:
        return round_to_fp8(x) if self.layout.kind == FP8_KIND else x

    def f16(self, x: Array) -> Array:
        return round_to_f16(x) if self.layout.kind == FP8_KIND else x

    def dense(self, name: str, x: Array) -> Array:
        weight, bias = self.weights[name]
        return plus(multiply(jnp.matmul, self.fp8(x), weight, self.factor_dtype), bias)

    def einsum(self, subscripts: str, a: Any, b: Array) -> Array:
        return wide_einsum(subscripts, a, b, self.factor_dtype)

    def norm(self, name: str, x: Array) -> Array:
        (scale, bias), kind, eps = self.weights[name], self.layout.kind, self.layout.eps
        if kind in (SWIN, HIERA):
            return jax.vmap(jax.vmap(lambda token: normalize(token, scale, bias, eps)))(x)
        if kind == FP8_KIND or name == "norm1":
            x = x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + eps)
        return plus(x * scale[None, None], bias)

    def add(self, x: Array, branch: Array, index: int) -> Array:
        if self.scales is None:
            return x + branch
        return (widened(x) + self.scales[index] * widened(branch)).astype(x.dtype)

    def embed(self, x: Array) -> Array:
        x = jax.nn.relu(self.dense("embed1", x))
        return self.f16(self.dense("embed2", x) if self.layout.embedded else x)

    def split(self, qkv: Array) -> tuple[Array, Array, Array]:
        """Windows of `qkv` as queries, keys and values of `[windows, tokens, heads, width]`."""
        layout = self.layout
        qkv = qkv.reshape(*qkv.shape[:3], layout.parts, layout.heads, layout.head_width)
        q, k, v = (qkv[:, :, :, i] for i in (0, max(layout.parts - 2, 0), -1))
        q = jax.vmap(pool_cells)(q) if layout.pools else q
        return lax.collapse(q, 1, 3), lax.collapse(k, 1, 3), lax.collapse(v, 1, 3)

    def join(self, heads: Array) -> Array:
        return self.grid.join(lax.collapse(heads, 2), 1 + self.layout.pools)

    def attend(self, u: Array) -> Array:
        """Attention within the windows of a padded map."""
        kind = self.layout.kind
        q, k, v = self.split(self.dense("qkv", self.grid.cut(u)))
        if self.layout.parts == 1:
            return self.join(self.einsum("hqk,wkhd->wqhd", self.table, v))
        if kind in (SWIN, HIERA):
            q = q * self.layout.head_width**-0.5
        scores = plus(self.einsum("wqhd,wkhd->whqk", self.fp8(q), self.fp8(k)), self.table)
        if kind == SWIN:
            scores = jnp.where(self.grid.keys()[:, None, None], scores, -jnp.inf)
        if kind in (SWIN, HIERA):
            weights = jax.nn.softmax(scores)
        else:
            weights = l2_exponential(scores) if kind == L2 else fp8_exponential(self.f16(scores))
            weights = self.f16(weights * (1 / weights.sum(-1, keepdims=True)))
        return self.join(self.einsum("whqk,wkhd->wqhd", weights, self.f16(v)))

    def widen(self, x: Array, coarse: Array | None) -> Array:
        """The reflected map, out to the windows' edges, plus the expanded one."""
        wide = self.grid.pad(x, "reflect")
        if coarse is None:
            return wide
        # It reflects on its own grid.
        return self.f16(wide + _spread_cells(self.grid.pad(coarse, "reflect", 2)))

    def block(self, x: Array, coarse: Array | None) -> Array:
        grid, kind = self.grid, self.layout.kind
        if kind in (SWIN, HIERA):
            u = self.norm("norm1", x)
            attended = self.attend(grid.pad(u, "constant"))
            x = pool_cells(self.dense("shortcut", u)) if self.layout.pools else x
        else:
            wide = self.widen(x, coarse)
            attended, x = self.attend(self.norm("norm1", wide)), grid.crop(wide)
        x = self.add(x, self.dense("projection", attended), 0)
        hidden = self.dense("up", self.norm("norm2", x))
        hidden = ACTIVATIONS["gelu"](hidden) if kind in (SWIN, HIERA) else soft_gate(hidden)
        return self.add(x, self.dense("down", hidden), 1)

    def merge(self, y: Array) -> Array:
        merged = self.dense("merge", _gather_cells(y))
        return self.fp8(clip(merged, MERGE_BOUND)) if self.layout.kind == FP8_KIND else merged

    def run(self) -> list[Array]:
        """The layer's map if a stage before the merge makes one, and then the merged map if any."""
        x, coarse, layout = self.x, self.coarse, self.layout
        if layout.features:
            x = self.embed(x)
        if coarse is not None:
            coarse = self.fp8(self.dense("expand", coarse))
        if not layout.heads:
            if coarse is not None:
                x = self.f16(plus(_spread_cells(coarse), x))
            return [self.merge(x) if layout.merged else x]
        if x.size:
            y = self.block(x, coarse)
        else:  # There is nothing to reflect.
            size = (s // (1 + layout.pools) for s in x.shape[:2])
            y = jnp.zeros((*size, layout.outputs), x.dtype)
        out = self.fp8(y) if self.rounds_output else self.f16(y)
        return [out, self.merge(y)] if layout.merged else [out]


def layer(**arguments: Any) -> list[Array]:
    return Stages(**arguments).run()
