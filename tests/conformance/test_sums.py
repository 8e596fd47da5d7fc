"""Every sum in a gradient is f32, and on a CPU its order does not follow the thread count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ops
from jaxops._core.accuracy import TOLERANCE
from jaxops._core.samples import BATCH, Sample, normal
from jaxops.ops._samples import attention, deformable, window
from tests.conformance import CASES, FIRST, every_op, over, programs
from tests.support import Case, assert_close, in_float64, output_of, pull_back

COPIES = 200  # A bf16 sum stops growing at 256 times its term.


def in_int8(op):
    (sample,) = (case.sample for case in FIRST if case.op == op)
    return Sample(op, "int8", {**sample.arguments, "int8": True})


_GROUPED = {"q": normal(5, 12, 4), "k": normal(7, 2, 4), "v": normal(7, 2, 4), "scale": normal()}
# What the ops' own samples leave out, since it has no oracle or is too large for the emulator.
FURTHER = [
    window.block("wide", "swin", (2, 9, 10, 384), 7, 2, 8, branch_scales=normal(2, 2)),
    window.block("wide", "l2", (2, 20, 18, 8), 18, 2, 4, offset=(1, 1)),
    window.block("encoder", "fp8", (2, 10, 12, 8), 4, 2, 8, 2, embed=(8, 8), merge=8),
    deformable.fused("many", (2,), deformable.TWO, 9, 5, 2, 4, 20, (9, 2, 4)),
    Sample("attention", "grouped", _GROUPED),
    *map(in_int8, ("linear", "mlp", "window_attention")),
]


def lower_gradient(function, floats, inputs):
    def gradients(cotangent, *xs):
        pulled = jax.vjp(function, *xs)[1](cotangent)
        return [pulled[i] for i in floats]

    with programs.strict_promotion():
        return jax.jit(gradients).lower(jax.eval_shape(function, *inputs), *inputs)


@over(case for case in [*CASES, *map(Case, FURTHER)] if case.has_kernel)
def test_no_sum_is_left_to_xla(case):
    """Under strict promotion, with every operand shared by one `vmap` or another."""
    inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in case.inputs("bfloat16")]
    function = case.using("native")
    count = len(inputs)
    subsets = [{0}, set(range(1, count))]
    if case.op not in ("window_block", "patch_merge", "patch_expand", "token_embed"):
        subsets.append({count - 1})  # Packing, which is plain JAX, joins the other ops' weights.
    for mapped in filter(None, subsets):
        function = jax.vmap(function, [0 if i in mapped else None for i in range(count)])
        for i in mapped:
            inputs[i] = jax.ShapeDtypeStruct((5, *inputs[i].shape), inputs[i].dtype)
    assert not programs.unordered_sums(lower_gradient(function, case.floats, inputs))


@pytest.mark.parametrize("implementation", [None, "reference"])
@every_op
def test_half_precision_with_f32_weights_has_no_narrow_sum(case, implementation):
    inputs = case.mixed_inputs("bfloat16")
    lowered = lower_gradient(case.using(implementation), case.floats, inputs)
    assert not programs.narrow_sums(lowered)


def test_a_thin_product_whose_forward_pass_is_left_to_xla():
    inputs = np.ones((4096, 8), "f4"), np.ones((8, 8), "f4")
    assert not programs.unordered_sums(lower_gradient(ops.linear, [0, 1], inputs))


def test_the_reader_finds_a_narrow_sum():
    inputs = np.ones((9, 2), jnp.bfloat16), np.ones((1, 2), jnp.bfloat16)
    assert programs.narrow_sums(lower_gradient(jnp.add, [1], inputs)) == [("reduce", "bf16")]


@pytest.mark.any_jax
@every_op
def test_long_sums_in_half_precision(case):
    """With the batch repeated, a shared operand's gradient is that many times as large."""
    inputs = case.inputs("bfloat16")
    out = jax.eval_shape(case.using(None), *inputs)
    cotangent = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    once = in_float64(pull_back(case, "reference"), cotangent, *inputs)

    def repeated(x):
        return np.concatenate([x] * COPIES) if len(x) == BATCH else x

    got = jax.jit(pull_back(case, "native"))(*map(repeated, (cotangent, *inputs)))
    assert {x.dtype.name for x in got} == {"bfloat16"}
    want = [repeated(x) if len(x) == BATCH else COPIES * x for x in once]
    assert_close(got, want, TOLERANCE["bfloat16"])


@pytest.mark.parametrize("pad_dtype", ["bfloat16", "float32"])
def test_the_gradient_of_a_pad_that_fills_many_tokens(pad_dtype):
    case = Case(attention.windows("", (64, 8, 8), 2, 8, window=7, pad=normal(3, 2, 8)))
    qkv, pad = case.inputs("bfloat16")
    arguments = np.ones((64, 8, 8, 2, 8), qkv.dtype), qkv, pad.astype(pad_dtype)
    want = in_float64(pull_back(case, "reference"), *arguments)
    assert_close(jax.jit(pull_back(case, None))(*arguments), want, TOLERANCE["bfloat16"])


def test_devices_sum_a_half_precision_weights_gradient_in_f32():
    mesh = jax.make_mesh((4,), ("d",))
    manual = jax.shard_map(
        ops.linear, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")
    )
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((8, 3), jnp.bfloat16), jax.P("d"))
        lowered = lower_gradient(manual, [1], (x, np.ones((3, 5), jnp.bfloat16)))
    assert programs.sums_of_xla(lowered) == [("all_reduce", "f32")]


DIGESTS = """
import hashlib, jax, math, numpy as np
from jaxops import nn, ops
from jaxops._core.samples import BATCH
from tests.conformance import CASES, FIRST

def show(label, function, *inputs):
    def run(*inputs):
        out, pull_back = jax.vjp(function, *inputs)
        return jax.tree.leaves((out, pull_back(out)))
    data = b"".join(x.tobytes() for x in jax.jit(run)(*inputs) if x.dtype == "float32")
    print(label, hashlib.sha256(data).hexdigest())

for case in CASES:
    if sum(math.prod(array.shape) for array in case.arrays) > 2000:  # Smaller ones are one task.
        show(case, case.using("native"), *case.inputs())
for case in FIRST:
    inputs = [np.concatenate([x] * 400) if len(x) == BATCH else x for x in case.inputs()]
    show(f"{case}, repeated", case.using(None), *inputs)

rng = np.random.default_rng(0)
block = jax.eval_shape(lambda: nn.WindowBlock.init(jax.random.key(0), 384, heads=12, window=7))
block = jax.tree.map(lambda x: rng.standard_normal(x.shape, "f4") / 20, block)
show("wide Swin", nn.WindowBlock.__call__, block, rng.standard_normal((21, 23, 384), "f4"))

q = np.ones((1000, 1, 16), "f4")
v = np.where(np.arange(1000)[:, None, None] == 700, np.float32("inf"), q)
print(np.isnan(ops.attention(q, q, v, is_causal=True)).sum())
"""


@pytest.mark.any_jax
@pytest.mark.processes
def test_bits_do_not_depend_on_the_thread_count():
    # XLA sizes its pool by PJRT_NPROC.
    one, many = (output_of(DIGESTS, PJRT_NPROC=count).splitlines() for count in ("1", "13"))
    assert len(one) > len(CASES) // 3
    assert one == many
