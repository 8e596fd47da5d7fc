import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops import ops
from jaxops.ops._samples import conv as samples
from jaxops.ops._samples.conv import REFLECT, normed
from tests.support import as_case, assert_close, both

conv = as_case(samples.conv)


def test_by_hand():
    x = np.arange(1.0, 5).reshape(2, 2, 1)
    kernel = np.array([1.0, 10, 100, 1000]).reshape(2, 2, 1, 1)
    assert ops.conv2d(x, kernel).item() == 4321  # The kernel is not flipped.
    assert ops.conv2d(x, kernel, stride=2, padding=1)[..., 0].tolist() == [[1000, 200], [30, 4]]


@both
def test_a_group_norm_far_from_zero(implementation):
    case = conv("far", (50, 90, 4), (1, 1, 4, 3), **normed(4, 2))
    x, *rest = case.inputs()
    x += np.array([10_000, 10_001, -3000, -3000], "f4")
    assert_close(case.using(implementation)(x, *rest), case.oracle(x, *rest))


def test_the_depthwise_gradient_keeps_no_copy_per_tap():
    x, kernel = jax.ShapeDtypeStruct((4, 56, 56, 64), "f4"), np.ones((7, 7, 1, 64), "f4")
    gradient = jax.grad(lambda *xs: ops.conv2d(*xs, padding=3, groups=64).sum(), (0, 1))
    compiled = jax.jit(gradient).lower(x, kernel).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 4 * x.size


small = st.integers(1, 4)


@pytest.mark.gpu
@given(small, small, small, st.tuples(small, small), st.tuples(small, small), st.integers(0, 3))
def test_any_geometry(groups, inputs, outputs, taps, stride, padding):
    x, kernel = (2, 5, 7, groups * inputs), (*taps, inputs, groups * outputs)
    case = conv("any", x, kernel, stride=stride, padding=padding, groups=groups)
    assert_close(case.using("native")(*case.inputs()), case.oracle(*case.inputs()))


@given(*[st.tuples(small, small)] * 3, st.sampled_from(["SAME", "VALID"]), st.sampled_from([1, 4]))
def test_dilation_and_named_paddings_are_those_of_xla(taps, stride, dilation, padding, groups):
    x, kernel, _ = conv("any", (2, 13, 14, 4), (*taps, 4 // groups, 4)).inputs()
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    layout = "NHWC", "HWIO", "NHWC"
    want = jax.lax.conv_general_dilated(x, kernel, stride, padding, None, dilation, layout, groups)
    assert_close(ops.conv2d(x, kernel, **options, implementation="native"), want)


@pytest.mark.parametrize(
    ("kernel", "options", "error", "message"),
    [
        ((3, 3, 4, 6), {"stride": 0}, ValueError, "`stride` must be from 1"),
        ((3, 3, 4, 6), {"stride": 1.5}, TypeError, "`stride` must be a static integer"),
        ((3, 3, 4, 6), {"padding": -1}, ValueError, "`padding` must be from 0"),
        ((3, 3, 4, 6), {"padding": "same"}, ValueError, "`padding` .* got 'same'"),
        ((3, 3, 4, 6), {"dilation": 0}, ValueError, "`dilation` must be from 1"),
        ((3, 3, 4, 6), {"dilation": 3}, ValueError, r"got \(7, 7\) with its `dilation`"),
        ((3, 3, 4, 6), {"groups": 0}, ValueError, "`groups` must be from 1"),
        ((3, 3, 1, 6), {"groups": 4}, ValueError, "`groups` must divide the 4 .* the 6"),
        ((3, 3, 3, 6), {}, ValueError, "`kernel` must take 4 channels.* but takes 3"),
        ((6, 3, 4, 6), {}, ValueError, r"padded size \(5, 5\), got \(6, 3\)"),
        ((3, 3, 4, 6), {"padding": 5, **REFLECT}, ValueError, r"below the size of `x`, \(5, 5\)"),
        ((3, 3, 4, 6), {"padding_mode": "wrap"}, ValueError, "`padding_mode` must be"),
        ((3, 3, 4, 6), {"norm_groups": 3}, ValueError, "`norm_groups` must divide the 4"),
        ((3, 3, 4, 6), {"pre_activation": "tanh"}, ValueError, "`pre_activation` must be one of"),
        ((0, 3, 4, 6), {}, ValueError, r"got \(0, 3\)"),
    ],
)
def test_conv2d_refusals(kernel, options, error, message):
    with pytest.raises(error, match=message):
        ops.conv2d(np.ones((5, 5, 4)), np.ones(kernel), **options)


def test_patch_embed_refusals():
    kernel = np.ones((7, 7, 3, 4))
    with pytest.raises(ValueError, match=r"takes 3 channels but `pixels` has 8.*`planar` is False"):
        ops.patch_embed(np.ones((3, 8, 8)), kernel)
    with pytest.raises(ValueError, match=r"`position` .* \(2, 2\), got \(3, 2\)"):
        ops.patch_embed(np.ones((8, 8, 3)), kernel, position=np.ones((3, 2, 4)))
