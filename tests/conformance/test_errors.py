import jax
import numpy as np
import pytest

from jaxops._core.apply import registered_ops
from jaxops._core.sharding import partitioning
from tests.conformance import WITH_KERNEL, beyond, every_op, over
from tests.support import widen


def trace(case, inputs):
    return jax.eval_shape(case.using("native"), *inputs)


@every_op
def test_a_wrong_dtype_names_the_argument(case):
    for i, x in enumerate(case.inputs()):
        inputs = case.inputs()
        inputs[i] = x.astype("int32")
        with pytest.raises(TypeError, match=rf"{case.op}: `\w+` must be .* got int32"):
            trace(case, inputs)


@over(WITH_KERNEL)
def test_native_refuses_float64(case):
    with jax.enable_x64(), pytest.raises(TypeError, match=r"`\w+` is float64"):
        trace(case, widen(case.inputs()))


@every_op
def test_a_wrong_shape_names_the_argument(case):
    first, *rest = case.inputs()
    with pytest.raises(ValueError, match=rf"{case.op}: .*`\w+`"):
        trace(case, [np.float32(1), *rest])
    for i, x in enumerate(rest):
        for shape in [(13, *x.shape), (*x.shape[:-2], *[13] * min(x.ndim, 2))]:
            with pytest.raises(ValueError, match=rf"(?s){case.op}: .*`\w+`.*13"):
                trace(case, [first, *rest[:i], np.zeros(shape, x.dtype), *rest[i + 1 :]])


@pytest.mark.kernel
@pytest.mark.any_jax
@over(WITH_KERNEL, beyond("linear", "window_block"))
def test_the_handler_checks_again(case, monkeypatch):
    """Replays each custom call of the op and its gradient by hand, with one thing wrong."""
    calls, lower = [], partitioning.custom_call

    def record(ctx, values, target, attributes, call):
        attributes_in_full = {**attributes, "batch_rank": np.int64(call.rank)}
        calls.append((target, [*ctx.avals_in], [*ctx.avals_out], attributes_in_full))
        return lower(ctx, values, target, attributes, call)

    monkeypatch.setattr(partitioning, "custom_call", record)
    jax.jit(case.using("native")).lower(*case.inputs())
    if case.has_backward:
        jax.jit(case.gradient("native")).lower(*case.inputs())
    assert calls

    def replay(target, operands, results, attributes):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results]
        arrays = [np.ones(x.shape, x.dtype) for x in operands]
        jax.block_until_ready(jax.ffi.ffi_call(target, shapes)(*arrays, **attributes))

    # An op may sum over its first input's last axis, which then has any size.
    signature = registered_ops()[case.op].signature
    first, *others = jax.tree.leaves([[*signature.inputs.values()], signature.outputs])
    is_free = not signature.derive and first.split()[-1] not in " ".join(others).split()

    def spoiled(avals, may_resize_first=True):
        for i, x in enumerate(avals):
            # An axis may broadcast from 1, and one that is sliced may be larger.
            narrower = (*x.shape[:-1], 2 if x.shape[-1] > 2 else 13)
            resized = [(narrower, x.dtype)] if i or may_resize_first else []
            for shape, dtype in [*resized, (x.shape, "int8"), ((), x.dtype)]:
                yield [*avals[:i], jax.ShapeDtypeStruct(shape, dtype), *avals[i + 1 :]]

    for target, operands, results, attributes in calls:
        kernel = target.removeprefix("jaxops_")
        replay(target, operands, results, attributes)
        wrong = [(xs, results, attributes) for xs in spoiled(operands, not is_free)]
        wrong += [(operands, xs, attributes) for xs in spoiled(results)]
        wrong += [(operands[1:], results, attributes)]
        wrong += [(operands, results, attributes | {"results": "other"})]
        wrong += [(operands, results, attributes | {"batch_rank": np.int64(n)}) for n in (-1, 9)]
        for faulty in wrong:
            with pytest.raises(jax.errors.JaxRuntimeError, match=f"INVALID_ARGUMENT.*{kernel}"):
                replay(target, *faulty)
