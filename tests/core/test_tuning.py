"""`jaxops.tune`, with a clock that the tests set, so that no result depends on a real time."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxops
from jaxops import nn, ops
from jaxops._core import library, reference, tuning
from tests.conformance import FIRST, NAMED, over
from tests.support import assert_close, output_of, run_python

X, WEIGHT = np.random.default_rng(0).standard_normal((2, 16, 16), "f4")


@pytest.fixture
def clock(monkeypatch):
    """Seconds by choice. The whole function takes `whole` times as long after each change."""
    seconds = {"kernel": 1.0, "parts": 1.0, "plain": 1.0, "whole": 0.5}

    def race(rivals, *_, **__):
        assert all(jax.tree.leaves(run()) for run in rivals.values())
        if all(isinstance(name, str) for name in rivals):
            return {name: seconds[name] for name in rivals}
        return {table: seconds["whole"] ** i for i, table in enumerate(rivals)}

    monkeypatch.setattr(tuning, "_race", race)
    return seconds


def kernels_in(function, *arguments):
    return sorted(re.findall(r"custom_call @jaxops_(\w+)", function.lower(*arguments).as_text()))


@jax.jit
def layer(x, weight):
    return ops.softmax(ops.linear(x, weight, activation="gelu"))


def test_a_table_reaches_a_compiled_function_and_only_its_own_calls(clock):
    want = layer(X, WEIGHT)
    clock["plain"] = 0.5
    choices = jaxops.tune(layer, X, WEIGHT)
    assert len(choices) == 2 and "plain, in place of kernel: kernel 1e+03 ms" in str(choices)
    with choices:
        assert kernels_in(layer, X, WEIGHT) == []
        assert_close(layer(X, WEIGHT), want)
        assert kernels_in(layer, X[:3], WEIGHT) == ["linear", "softmax"]
        with jaxops.default_implementation("native"):
            assert kernels_in(layer, X, WEIGHT) == ["linear", "softmax"]
        with ThreadPoolExecutor(1) as other:
            assert other.submit(kernels_in, layer, X, WEIGHT).result() == ["linear", "softmax"]
        traced = layer.trace(X, WEIGHT)
    assert "custom_call" not in traced.lower().as_text()
    assert kernels_in(layer, X, WEIGHT) == ["linear", "softmax"]


@pytest.mark.parametrize(("plain", "kernels"), [(0.97, ["linear", "softmax"]), (0.9, [])])
def test_only_a_clear_margin_changes_a_choice(clock, plain, kernels):
    clock["plain"] = plain
    with jaxops.tune(layer, X, WEIGHT):
        assert kernels_in(layer, X, WEIGHT) == kernels


@pytest.mark.parametrize(("whole", "kernels"), [(0.5, ["add"]), (2, [])])
def test_a_kernel_must_gain_more_than_the_fusion_that_it_prevents(clock, whole, kernels):
    clock |= {"kernel": 0.5, "whole": whole}
    with jaxops.tune(ops.add, X, b=X):
        assert kernels_in(jax.jit(ops.add), X, X) == kernels


def test_no_change_stands_that_slows_the_whole_function(clock):
    clock |= {"plain": 0.5, "whole": 2}
    with jaxops.tune(layer, X, WEIGHT):
        assert kernels_in(layer, X, WEIGHT) == ["linear", "softmax"]


def test_arguments_that_are_not_arrays_are_static(clock):
    clock["plain"] = 0.5
    run = jax.jit(lambda x, n, name: ops.linear(x[:n], x, activation=name), static_argnums=(1, 2))
    with jaxops.tune(run, X, 5, name="relu"):
        assert kernels_in(run, X, 5, "relu") == []
    with pytest.raises(TypeError, match="needs arrays"):
        jaxops.tune(ops.softmax, jax.ShapeDtypeStruct((3, 4), "f4"))


def test_f16_keeps_its_range_whatever_is_chosen(clock):
    """The hidden layer and the weights' gradients are past it, and the result is not."""

    def loss(weights, x):
        return ops.mlp(x, weights[0], None, weights[1], None, activation="relu").astype("f4").sum()

    clock["plain"] = 0.5
    step, arguments = jax.jit(jax.grad(loss)), ((1e3 * WEIGHT, 1e-3 * X), (300 * X).astype("f2"))
    with jaxops.tune(step, *arguments):
        assert kernels_in(step, *arguments) == []
        got = step(*arguments)
    assert_close(got, step(*arguments))


def test_long_f16_sums_pass_the_check(clock):
    x, weight = np.ones((2**18, 8), "f2"), np.ones((8, 8), "f2")
    gradient = jax.grad(lambda weight, x: ops.linear(x, weight, weight[0]).astype("f4").mean())
    assert "kernel 1e+03 ms, plain 1e+03 ms" in str(jaxops.tune(gradient, weight, x))


@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.vmap(f, (0, None))])
def test_both_passes_are_chosen_together_and_apart_from_inference(clock, transform):
    clock["plain"] = 0.5
    step = jax.jit(transform(jax.grad(lambda x, w: ops.linear(x, w, activation="gelu").sum(), 1)))
    want, choices = step(X, WEIGHT), jaxops.tune(step, X, WEIGHT)
    assert len(choices) == 1 and "with gradients of weight" in str(choices)
    with choices:
        assert kernels_in(step, X, WEIGHT) == []
        assert_close(step(X, WEIGHT), want)
        assert kernels_in(layer, X, WEIGHT) == ["linear", "softmax"]


def test_the_parts_of_a_call_are_tuned_in_turn(clock):
    clock |= {"parts": 0.5, "plain": 2}
    block, x = nn.WindowBlock.init(jax.random.key(0), 16, heads=2, window=4), X.reshape(4, 4, 16)
    run = jax.jit(nn.WindowBlock.__call__)
    choices = jaxops.tune(run, block, x)
    assert sorted(set(re.findall(r"^(\w+)\(", str(choices), re.M))) == [
        *("attention", "linear", "mlp", "window_block")
    ]
    with choices:
        assert kernels_in(run, block, x) == ["attention", "linear", "linear", "mlp"]
        got = run(block, x)
    assert_close(got, run(block, x))


def test_tuning_within_a_table_extends_it(clock):
    clock["plain"] = 0.5
    with jaxops.tune(ops.softmax, X):
        clock["plain"] = 2
        both = jaxops.tune(layer, X, WEIGHT)
    with both:
        assert kernels_in(layer, X, WEIGHT) == ["linear"]


@pytest.mark.any_jax
@over([*FIRST, NAMED["window_block-swin-shifted"]])
def test_every_candidate_of_every_op_passes_its_check(clock, case):
    """One that did not would warn."""
    choices = jaxops.tune(
        jax.value_and_grad(case.loss(None), case.floats), *case.inputs("bfloat16")
    )
    assert f"\n{case.op}(" in str(choices) or not case.has_kernel


def test_a_wrong_candidate_is_never_chosen(clock, monkeypatch):
    def wrong_where_it_narrows(call, recipe, *operands):
        return [x + 1e-3 * bool(recipe.narrow) for x in run(call, recipe, *operands)]

    run, clock["plain"] = reference.run, 0.1
    monkeypatch.setattr(reference, "run", wrong_where_it_narrows)
    with pytest.warns(RuntimeWarning, match=r"softmax\(.* differs from its reference as 'plain'"):
        choices = jaxops.tune(ops.softmax, X[:5])
    with choices:
        assert kernels_in(jax.jit(ops.softmax), X[:5]) == ["softmax"]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_it_refuses_to_run_inside_a_trace(transform):
    with pytest.raises(RuntimeError, match="cannot be called inside"):
        transform(lambda x: jaxops.tune(ops.softmax, x))(X)
    with pytest.raises(RuntimeError, match="cannot be called inside"):
        jax.jit(lambda: jaxops.tune(ops.softmax, X))()


def test_with_the_real_clock():
    with jaxops.tune(layer, X, WEIGHT) as choices:
        assert_close(layer(X, WEIGHT), jax.nn.softmax(jax.nn.gelu(X @ WEIGHT, approximate=False)))
    assert len(re.findall(r"kernel [\d.e-]+ ms, plain [\d.e-]+ ms", str(choices))) == 2


@pytest.fixture
def saved(clock, tmp_path):
    clock["plain"] = 0.5
    choices = jaxops.tune(ops.softmax, X)
    choices.save(path := tmp_path / "choices.json")
    assert jaxops.Choices.load(path) == choices
    return path


LOWER = """
import jax, jaxops
print(jax.jit(jaxops.ops.softmax).lower(jax.numpy.ones((16, 16))).as_text())
"""


@pytest.mark.processes
def test_a_file_applies_to_a_whole_program(saved):
    assert json.loads(saved.read_text())["jaxops_format"] == 1
    assert "jaxops_softmax" not in output_of(LOWER, JAXOPS_CHOICES=str(saved))
    info = run_python(
        "-m", "jaxops", "info", JAXOPS_CHOICES=str(saved), XDG_CACHE_HOME=str(saved.parent)
    )
    assert "softmax(x=f32[16,16])\n    plain, in place of kernel" in info.stdout
    refused = run_python("-c", LOWER, JAXOPS_CHOICES=str(saved.with_name("absent")))
    assert "FileNotFoundError: JAXOPS_CHOICES is" in refused.stderr


@pytest.mark.processes
def test_a_file_from_another_device_is_refused(saved):
    contents = json.loads(saved.read_text())
    contents["device"]["architecture"] = "avx9000"
    saved.write_text(json.dumps(contents), encoding="utf-8-sig")
    message = rf"measured on .*\(avx9000\), but this device is .*\({library.CPU.variant}\)"
    with pytest.raises(ValueError, match=message), jaxops.Choices.load(saved):
        pass
    assert re.search(message, run_python("-c", LOWER, JAXOPS_CHOICES=str(saved)).stderr)
    again = "import jaxops, numpy; print(jaxops.tune(jaxops.ops.softmax, numpy.ones((3, 4), 'f4')))"
    assert "softmax(x=f32[3,4])" in output_of(again, JAXOPS_CHOICES=str(saved))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (library.VERSION, "9.8.7", rf"jaxops 9\.8\.7, but this is jaxops {library.VERSION}"),
        ('"jaxops_format": 1', '"jaxops_format": 2', "format version 2"),
        ('"choice": "plain"', '"choice": "fast"', "damaged: a choice must be one of"),
        ('"device"', '"machine"', "damaged: it has no 'device'"),
        ("}\n}", "", "cut off, or is not a table"),
    ],
)
def test_other_files_are_refused_with_the_cause(saved, old, new, message):
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        jaxops.Choices.load(saved)
