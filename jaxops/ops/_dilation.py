"""A dilated convolution, as a batch of plain ones that does no further arithmetic.

Along an axis, output `y` reads the pixels `y * stride + tap * dilation`. These all leave one
remainder when divided by the dilation. So the outputs fall into phases, and each phase is a plain
convolution of every `dilation`-th pixel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax


@dataclass(frozen=True)
class _Axis:
    size: int
    taps: int
    stride: int
    dilation: int

    @property
    def outputs(self) -> int:
        return (self.size - (self.taps - 1) * self.dilation - 1) // self.stride + 1

    @property
    def phase_stride(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    def split(self, x: Array, axis: int) -> Array:
        """The pixels of each phase, along a new first axis. Output `y` is in phase `y % period`."""
        period = self.dilation // math.gcd(self.stride, self.dilation)
        outputs_each = -(-self.outputs // period)
        length = (outputs_each - 1) * self.phase_stride + self.taps
        starts = [phase * self.stride for phase in range(min(period, self.outputs))]
        rows = max(starts[-1] // self.dilation + length, -(-self.size // self.dilation))
        margins = [(0, 0)] * x.ndim
        margins[axis] = 0, rows * self.dilation - self.size
        shape = *x.shape[:axis], rows, self.dilation, *x.shape[axis + 1 :]
        by_remainder = jnp.moveaxis(jnp.pad(x, margins).reshape(shape), axis + 1, 0)
        if self.stride == 1:  # The phases are the remainders, so this is only a transposition.
            return lax.slice_in_dim(by_remainder[: len(starts)], 0, length, axis=axis + 1)
        places = (divmod(start, self.dilation) for start in starts)
        return jnp.stack(
            [lax.slice_in_dim(by_remainder[r], i, i + length, axis=axis) for i, r in places]
        )


def by_phases(
    convolve: Callable[..., Array],
    x: Array,
    kernel_shape: tuple[int, ...],
    stride: tuple[int, int],
    dilation: tuple[int, int],
) -> Array:
    """`x` is one padded image, and `convolve` takes a batch of them and a `stride`."""
    down, across = (_Axis(x.shape[i], kernel_shape[i], stride[i], dilation[i]) for i in (0, 1))
    phases = down.split(across.split(x, 1), 1)
    y = convolve(phases, stride=(down.phase_stride, across.phase_stride))
    # From [row phase, column phase, y, x, channel]. Explicit shardings follow one merge at a time.
    y = lax.collapse(lax.collapse(y.transpose(2, 0, 3, 1, 4), 2, 4), 0, 2)
    return y[: down.outputs, : across.outputs]
