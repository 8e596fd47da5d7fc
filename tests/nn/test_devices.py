"""Blocks that train on several devices, and on several hosts."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxops
from jaxops import nn
from notebooks import data_parallel
from tests.conformance.test_sharding import MOVES_DATA, every_mode, make_mesh, place
from tests.nn.test_deformable import KEY, LEVELS, SIZES, shaken
from tests.support import assert_close, relative_error, run_python


def window(**options):
    def init():
        return nn.WindowBlock.init(KEY, 6, heads=2, window=4, shift=1, **options)

    return init, [(5, 6, 6)], lambda block, x: block(x)


def deformable(layer, *shapes):
    def call(block, *arrays):
        return block(*arrays[:-1], jax.nn.sigmoid(arrays[-1]), LEVELS)

    return lambda: layer.init(KEY, 8, **SIZES), shapes, call


BLOCKS = {
    "swin": window(kind="swin"),
    "l2": window(kind="l2"),
    "deformable-encoder": deformable(nn.DeformableEncoderLayer, (30, 8), (30, 1, 2)),
    "deformable-decoder": deformable(nn.DeformableDecoderLayer, (5, 8), (30, 8), (5, 1, 2)),
}


def summed_elements(text):
    """How many floats the program sums over its devices."""
    results = "".join(re.findall(r"= (.*?) all-reduce(?:-start)?\(", text))
    shapes = re.findall(r"f32\[([\d,]*)\]", results)
    return sum(np.prod([int(n) for n in shape.split(",") if n], dtype=int) for shape in shapes)


@every_mode
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_under_a_sharded_batch(name, mode):
    init, shapes, call = BLOCKS[name]
    block, rng = shaken(jax.jit(init)()), np.random.default_rng(0)
    arrays = [rng.standard_normal((4, *shape), "f4") for shape in shapes]

    def gradient(function):
        return jax.jit(jax.grad(lambda *xs: jnp.sin(function(*xs)).sum(), (0, len(shapes))))

    mesh, specs = make_mesh(mode), (P(), *[P("d")] * len(arrays))
    placed = place(mesh, [block, *arrays], specs)
    manual = jax.shard_map(call, mesh=mesh, in_specs=specs, out_specs=P("d"))
    with jax.set_mesh(mesh):
        compiled = gradient(manual if mode == "shard_map" else call).lower(*placed).compile()
    # Joined, because the gradient of a key's bias is nothing but rounding.
    results = jax.device_get([compiled(*placed), gradient(call)(block, *arrays)])
    assert_close(*(np.concatenate(jax.tree.leaves(tree), None) for tree in results))
    assert not MOVES_DATA.search(compiled.as_text())
    # Each weight is summed once, as the kernel takes it: padded, and with Swin's table spread out.
    taken = jax.eval_shape(nn.WindowBlock.pack, block) if hasattr(block, "pack") else block
    assert 0 < summed_elements(compiled.as_text()) <= sum(x.size for x in jax.tree.leaves(taken))


@pytest.mark.processes
def test_two_hosts_train_as_one_device_does(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def host(index):
        return run_python(
            *(data_parallel.__file__, "--steps", 2, "--batch", 4, "--save", tmp_path / "net"),
            *("--coordinator", address, "--hosts", 2, "--host", index),
            JAX_COORDINATOR_BIND_ADDRESS=address,
            JAX_NUM_CPU_DEVICES="2",
        )

    with ThreadPoolExecutor() as pool:
        hosts = pool.map(host, range(2))
        first, _ = net, state = data_parallel.start()
        for step in range(2):
            batch = np.stack([data_parallel.example(step, index) for index in range(4)])
            net, state, _ = data_parallel.train_step(net, state, batch)
    for result in (hosts := list(hosts)):
        assert result.returncode == 0, result.stderr
    assert "on 4 devices" in hosts[0].stdout
    leaves = map(jax.tree.leaves, (first, net, jaxops.load(tmp_path / "net")))
    for before, want, got in zip(*leaves, strict=True):
        assert np.any(want != before)
        assert relative_error(got, want) < 1e-5
