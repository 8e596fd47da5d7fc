"""Trains a small denoising U-Net on every device of every host, with the batch sharded.

On one host:            python data_parallel.py
Under Slurm or mpirun:  srun python data_parallel.py --cluster
By hand, on each host:  python data_parallel.py --coordinator HOST:PORT --hosts 2 --host 0

It needs the extra `train`. Each host makes only its own part of a batch. An example depends on its
step and its place in the batch alone, so any number of devices trains the same net.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxops
from jaxops.models import WindowUNet

SIDE, NOISE = 16, 0.3
OPTIMIZER = optax.sgd(0.02, momentum=0.9)


def example(step: int, index: int) -> np.ndarray:
    """Noisy waves and clean ones, as [2, SIDE, SIDE, 3]. Your own data goes here."""
    rng = np.random.default_rng([step, index])
    y, x = np.indices((SIDE, SIDE, 1))[:2]
    clean = np.sin(rng.normal(0, 0.3, 3) * y + rng.normal(0, 0.3, 3) * x + rng.uniform(0, 7, 3))
    return np.stack([clean + rng.normal(0, NOISE, clean.shape), clean]).astype("f4")


def sharded_batch(step: int, size: int, mesh: jax.sharding.Mesh) -> jax.Array:
    def part(where: tuple[slice, ...]) -> np.ndarray:
        return np.stack([example(step, index) for index in range(size)[where[0]]])

    sharding = jax.NamedSharding(mesh, jax.P("batch"))
    return jax.make_array_from_callback((size, 2, SIDE, SIDE, 3), sharding, part)


@jax.jit
def start() -> tuple[WindowUNet, optax.OptState]:
    net = WindowUNet.init(jax.random.key(0), 3, 3, channels=(16, 32), heads=(1, 1))
    return net, OPTIMIZER.init(net)


@jax.jit
def train_step(
    net: WindowUNet, state: optax.OptState, batch: jax.Array
) -> tuple[WindowUNet, optax.OptState, jax.Array]:
    """The same code as for one device. XLA sums the weights' gradients over all of them."""
    loss, gradients = jax.value_and_grad(
        lambda net: jnp.square(net(batch[:, 0]) - batch[:, 1]).mean()
    )(net)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(net, updates), state, loss


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32, help="over all devices")
    parser.add_argument("--save", metavar="FILE", help="where host 0 writes the net")
    parser.add_argument("--cluster", action="store_true", help="ask the scheduler for the hosts")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="a free port of host 0")
    parser.add_argument("--hosts", type=int, help="how many there are")
    parser.add_argument("--host", type=int, help="which this is, from 0")
    given = parser.parse_args()
    if given.cluster or given.coordinator:
        jax.distributed.initialize(
            given.coordinator,
            given.hosts,
            given.host,
            cluster_detection_method=None if given.cluster else "deactivate",
        )
    if given.batch < 1 or given.batch % jax.device_count():
        parser.error(f"--batch must be a multiple of the {jax.device_count()} devices")

    mesh = jax.make_mesh((jax.device_count(),), ("batch",))
    is_first = jax.process_index() == 0
    with jax.set_mesh(mesh):
        net, state = start()
        for step in range(given.steps):
            net, state, loss = train_step(net, state, sharded_batch(step, given.batch, mesh))
            if (step % 10 == 0 or step == given.steps - 1) and is_first:
                print(f"step {step}: loss {loss:.5f} on {mesh.size} devices", flush=True)
    if given.save and is_first:
        jaxops.save(given.save, jax.device_get(net))


if __name__ == "__main__":
    main()
