import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.test_util import check_grads

from jaxops._core.apply import registered_ops
from jaxops._core.reference import substitute
from tests.conformance import FIRST, WITH_KERNEL, beyond, every_op, over
from tests.support import assert_close, custom_calls, in_float64, widen

# All ops share these rules, so the newest JAX checks them in two.
shared_rules = over(FIRST, beyond("linear", "window_attention", mark=pytest.mark.any_jax))
COPIES = 11  # No array of a first case has an axis of this size.


def stacked(case, axes, size):
    """Inputs with an axis of `size` where `axes` says, and the items that they hold."""
    draws = [case.inputs(seed=seed) for seed in range(size)]
    items = [[draws[0][i] if a is None else d[i] for i, a in enumerate(axes)] for d in draws]
    columns = zip(axes, zip(*items, strict=True), strict=True)
    return [xs[0] if axis is None else np.stack(xs, axis) for axis, xs in columns], items


def subsets(count):
    """Each argument alone, on its first or last axis in turn; all but the first; and all."""
    alone = [[-(i % 2) if j == i else None for j in range(count)] for i in range(count)]
    return [*alone, *([[None] + [0] * (count - 1)] if count > 2 else []), [-1] * count]


@over(WITH_KERNEL)
def test_vmap_is_one_call_that_copies_nothing(case):
    for axes in subsets(len(case.arrays)):
        inputs, items = stacked(case, axes, COPIES)
        compiled = jax.jit(jax.vmap(case.using("native"), axes)).lower(*inputs).compile()
        assert_close(compiled(*inputs), np.stack([case.oracle(*item) for item in items]))
        text = compiled.as_text()
        assert custom_calls(text, case.op) == 1
        operands = re.search(r"operand_layout_constraints=\{(.*?\})\}", text)[1]
        assert operands.count(f"[{COPIES},") == case.count_operands([a is not None for a in axes])


def _where_time_is_short(case):
    on_a_gpu = ("linear", "mlp", "deformable_attention", "fused_deformable_attention", "conv2d")
    marks = [] if case.op in on_a_gpu else [pytest.mark.exhaustive]
    return marks if case.op == "linear" else [*marks, pytest.mark.any_jax]


@pytest.mark.gpu
@over(WITH_KERNEL, _where_time_is_short)
def test_nested_vmap(case):
    count = len(case.arrays)
    outer = [0 if i % 2 == 0 else None for i in range(count)]
    inner = [0 if i % 3 or count == 1 else None for i in range(count)]
    rng = np.random.default_rng(0)
    inputs = [
        array.draw(rng, "f4", (2,) * (a is not None) + (3,) * (b is not None))
        for array, a, b in zip(case.arrays, outer, inner, strict=True)
    ]

    def pick(xs, axes, index):
        return [x if axis is None else x[index] for x, axis in zip(xs, axes, strict=True)]

    def nested(implementation):
        return jax.vmap(jax.vmap(case.using(implementation), inner), outer)

    compiled = jax.jit(nested("native")).lower(*inputs).compile()
    assert custom_calls(compiled.as_text(), case.op) == 1
    got = compiled(*inputs)
    for i, j in itertools.product(range(2), range(3)):
        assert_close(got[i, j], case.oracle(*pick(pick(inputs, outer, i), inner, j)))

    def gradient(implementation):
        return jax.grad(lambda *xs: jnp.sin(nested(implementation)(*xs)).sum(), case.floats)

    assert_close(jax.jit(gradient("native"))(*inputs), in_float64(gradient("reference"), *inputs))


@shared_rules
def test_vmap_of_grad(case):
    for axes in subsets(len(case.arrays))[:2]:
        inputs, items = stacked(case, axes, 2)
        compiled = jax.jit(jax.vmap(case.gradient("native"), axes)).lower(*inputs).compile()
        reference = case.gradient("reference")
        loop = [in_float64(reference, *item) for item in items]
        assert_close(compiled(*inputs), jax.tree.map(lambda *xs: np.stack(xs), *loop))
        calls = custom_calls(compiled.as_text(), f"{case.op}_backward")
        # The scale of a convolution's norm is a second, depthwise one.
        assert calls == case.has_backward + (case.op == "conv2d")


def along_a_line(case, function, inputs):
    """`function` of two numbers, each of which moves all the inputs in a direction of its own."""
    first, second = case.inputs(seed=1), case.inputs(seed=2)

    def moved(t):
        values = (inputs[i] + 0.1 * (t[0] * first[i] + t[1] * second[i]) for i in case.floats)
        return substitute(function, inputs, case.floats)(*values)

    return moved


@shared_rules
def test_first_and_second_derivatives(case):
    """In every order, if the op has rules beyond the two that all ops share."""
    op, modes = registered_ops()[case.op], (jax.jacfwd, jax.jacrev)
    orders = (
        list(itertools.product(modes, modes)) if case.has_backward or op.decomposition else [modes]
    )

    def derivatives(implementation):
        def run(t, *inputs):
            f = along_a_line(case, case.loss(implementation), inputs)
            if implementation == "reference":
                return [jax.jacfwd(f)(t)] + [jax.jacfwd(jax.jacfwd(f))(t)] * len(orders)
            return [jax.jacfwd(f)(t)] + [a(b(f))(t) for a, b in orders]

        return run

    arguments = np.zeros(2, "f4"), *case.inputs()
    got = jax.jit(derivatives("native"))(*arguments)
    assert_close(got, in_float64(derivatives("reference"), *arguments))


@shared_rules
def test_float64_derivatives_equal_differences(case):
    with jax.enable_x64():
        inputs = widen(case.inputs())
        if case.op == "nms":  # Its result jumps where two scores tie.
            inputs = [x + 1e-5 * np.arange(x.size).reshape(x.shape) for x in inputs]
        f = jax.jit(substitute(case.using(None), inputs, case.floats))
        check_grads(f, [inputs[i] for i in case.floats], order=1, eps=1e-7)


@shared_rules
def test_checkpoint_inside_scan(case):
    def gradient(implementation):
        def total(first, *rest):
            step = jax.checkpoint(lambda x: case.loss(implementation)(x, *rest))
            return lax.scan(lambda sum_, x: (sum_ + step(x), None), first.sum(), first)[0]

        return jax.grad(total, case.floats)

    inputs, _ = stacked(case, [0] + [None] * (len(case.arrays) - 1), 2)
    assert_close(jax.jit(gradient("native"))(*inputs), in_float64(gradient("reference"), *inputs))


@every_op
def test_eval_shape_and_disabled_jit(case):
    inputs = case.inputs()
    want = case.oracle(*inputs)
    out = jax.eval_shape(case.using("native"), *inputs)
    assert (out.shape, out.dtype) == (want.shape, "float32")
    with jax.disable_jit():
        assert_close(case.using("native")(*inputs), want)
