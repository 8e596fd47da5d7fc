"""Times the kernels beside plain JAX and PyTorch. `python -m benchmarks.gpu` runs this."""

import argparse
import copy
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import naf, plain_torch
from benchmarks.gpu import plain_jax, work
from benchmarks.table import with_gradients
from benchmarks.timing import print_header, print_row, race
from benchmarks.tracking import FULL
from benchmarks.windows import UNETS
from jaxops import default_implementation, ops
from jaxops.cli._info import print_setup
from jaxops.models import Naf, Prompt, Sam2, WindowUNet
from jaxops.models.sam2 import _encoder
from tests.models import clips, video_peer
from tests.support import relative_error

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
QUEUED = 20 if ON_GPU else 1  # Calls per wait, so that the device never idles between them.
ROUNDS = 5 if ON_GPU else 1
PLAIN = {"plain JAX": plain_jax.namespace("xla")}
CUDNN = {"JAX, cuDNN attention": plain_jax.namespace("cudnn")} if ON_GPU else {}


def to_torch(x: jax.Array) -> torch.Tensor:
    return torch.tensor(np.asarray(x.astype("f4"))).to(DEVICE, getattr(torch, x.dtype.name))


def sample(result: Any) -> np.ndarray:
    """Some of the last array of a result."""
    x = jax.tree.leaves(result)[-1].reshape(-1)[::101]
    return x.float().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x.astype("f4"))


def queued(run: Callable[[], Any]) -> Any:
    for _ in range(QUEUED):
        result = run()
    if ON_GPU and isinstance(jax.tree.leaves(result)[0], torch.Tensor):
        torch.cuda.synchronize()
    return result


def timed(rivals: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """Seconds per call. The first rival is ours. One that cannot run says why, and is left out."""
    (ours, run), *others = rivals.items()
    want, able = sample(run()), {ours: run}
    for name, run in others:
        try:
            error = relative_error(sample(run()), want)
        except (RuntimeError, NotImplementedError, ValueError) as reason:
            print(f"{name} did not run: {str(reason).splitlines()[0]}")
            continue
        if not error < 0.05:
            raise SystemExit(f"{name} and {ours} differ by {error:.2g}.")
        able[name] = run
    times = race({name: partial(queued, run) for name, run in able.items()}, ROUNDS)
    return {name: seconds / QUEUED for name, seconds in times.items()}


def arrays_of(shapes: list[tuple[int, ...]], dtype: str) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, s, dtype) / 4 for key, s in zip(keys, shapes, strict=True)]


def native(function: Callable, *arrays: jax.Array) -> jax.Array:
    with default_implementation("native"):
        return function(ops, *arrays)


def time_op(function: Callable, arrays: list[jax.Array], peers: Mapping) -> dict[str, float]:
    programs = {"jaxops": partial(native, function)}
    programs |= {name: partial(function, namespace) for name, namespace in peers.items()}
    rivals = {name: partial(jax.jit(program), *arrays) for name, program in programs.items()}
    return timed(rivals | {"PyTorch": partial(function, plain_torch, *map(to_torch, arrays))})


def cells(times: Mapping[str, float], names: list[str]) -> list[str]:
    """Our time, and each peer's over it."""
    ours = times["jaxops"]
    return [f"{ours * 1e3:.3g}", *(f"{times[n] / ours:.2f}" if n in times else "" for n in names)]


def bandwidth(arguments: argparse.Namespace) -> None:
    peers = [*PLAIN, "PyTorch"]
    for dtype in ("float32", "bfloat16"):
        items = 1 if arguments.rehearse else 256 // jnp.dtype(dtype).itemsize
        (x,) = arrays_of([(items, 2**20)], dtype)
        copies = {"JAX": partial(jax.jit(jnp.copy), x), "PyTorch": to_torch(x).clone}
        copy_rate = 2 * x.nbytes / min(timed(copies).values())
        print(f"\n{dtype}, {x.nbytes >> 20} MiB. A copy moves {copy_rate / 1e9:.0f} GB/s.\n")
        print_header("Op", "Share of that", "ms", *(f"{name} over ours" for name in peers))
        for label, (function, shapes) in work.memory_bound(items).items():
            arrays = arrays_of(shapes, dtype)
            out = jax.eval_shape(partial(function, ops), *arrays)
            moved = sum(each.size * each.dtype.itemsize for each in (*arrays, out))
            times = time_op(function, arrays, PLAIN)
            print_row(label, f"{moved / times['jaxops'] / copy_rate:.0%}", *cells(times, peers))


def products(arguments: argparse.Namespace) -> None:
    peers = [*PLAIN, *CUDNN, "PyTorch"]
    table = work.products(1, 32) if arguments.rehearse else work.products(8, 256)
    for dtype in ("bfloat16", "float32"):
        print(f"\n{dtype}{', with TF32 allowed to all' * (dtype == 'float32')}.\n")
        print_header("Op", "Default", "ms", *(f"{name} over ours" for name in peers))
        for label, (function, shapes) in table.items():
            arrays = arrays_of(shapes, dtype)
            lowered = jax.jit(partial(function, ops)).lower(*arrays).as_text()
            default = "native" if "custom_call @jaxops_" in lowered else "reference"
            fused = CUDNN if "attention" in label and dtype != "float32" else {}
            print_row(label, default, *cells(time_op(function, arrays, PLAIN | fused), peers))


def deformable(arguments: argparse.Namespace) -> None:
    levels = (
        ((10, 16), (5, 8)) if arguments.rehearse else ((100, 167), (50, 84), (25, 42), (13, 21))
    )
    for dtype in ("float32", "bfloat16"):
        print(f"\nDeformable attention, {dtype}.\n")
        print_header("Work", "ms", "plain JAX over ours")
        for label, (function, shapes) in work.deformable(
            levels, 30 if arguments.rehearse else 300
        ).items():
            arrays = arrays_of(shapes, dtype)
            arrays[1] = jax.random.uniform(jax.random.key(0), shapes[1], "f4")
            programs = {"jaxops": partial(native, function)}
            programs |= {name: partial(function, namespace) for name, namespace in PLAIN.items()}
            times = timed({name: partial(jax.jit(f), *arrays) for name, f in programs.items()})
            print_row(label, *cells(times, [*PLAIN]))


def encoder(arguments: argparse.Namespace) -> None:
    from transformers import Sam2Config, Sam2Model

    torch.manual_seed(0)
    model = Sam2Model(Sam2Config()).eval()  # The tiny model's sizes.
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        ours = Sam2.from_pretrained(folder).image_encoder
    ours = jax.tree.map(lambda x: x.astype("bfloat16"), ours)
    vision = model.vision_encoder.to(DEVICE, torch.bfloat16)
    decoder = model.mask_decoder.to(DEVICE, torch.bfloat16)

    def in_torch(pixels: torch.Tensor) -> tuple:
        fine, medium, coarse = vision(pixels).fpn_hidden_states
        return decoder.conv_s0(fine), decoder.conv_s1(medium), coarse.permute(0, 2, 3, 1)

    def in_jax(namespace: Any, implementation: Any, encode: Any, pixels: jax.Array) -> Any:
        stand_ins = {name: getattr(namespace, name) for name in ops.__all__}
        # The peers stand in for the smaller ops, so they get no fused block.
        fused = _encoder._FUSED_CHANNELS if namespace is ops else 0
        with (
            mock.patch.multiple(ops, **stand_ins),
            mock.patch.object(_encoder, "_FUSED_CHANNELS", fused),
            default_implementation(implementation),
        ):
            return encode(pixels)

    programs = {"jaxops": (ops, None), "jaxops, all native": (ops, "native")}
    programs |= {name: (namespace, None) for name, namespace in (PLAIN | CUDNN).items()}
    for images, side in [(1, 128)] if arguments.rehearse else [(1, 1024), (8, 1024)]:
        (pixels,) = arrays_of([(images, side, side, 3)], "bfloat16")
        rivals = {
            name: partial(jax.jit(partial(in_jax, *choice)), ours, pixels)
            for name, choice in programs.items()
        }
        planar = to_torch(pixels).permute(0, 3, 1, 2)
        rivals["PyTorch"] = partial(in_torch, planar)
        if arguments.torch_compile:
            rivals["PyTorch, compiled"] = partial(torch.compile(in_torch), planar)
        times = timed(rivals)
        print(f"\nSAM 2.1 tiny's encoder, random bf16 weights, {images} of {side}x{side}.\n")
        print_header("", "ms", "Over ours")
        for name, seconds in times.items():
            print_row(name, f"{seconds * 1e3:.3g}", f"{seconds / times['jaxops']:.2f}")


def tracker(arguments: argparse.Namespace) -> None:
    """From pixels on the device to logits. With random weights, only the times can be compared."""
    from transformers import Sam2VideoConfig, Sam2VideoInferenceSession, Sam2VideoModel

    torch.manual_seed(0)
    small = Sam2VideoConfig.from_dict(copy.deepcopy(clips.SMALL_VIDEO_CONFIG))
    model = Sam2VideoModel(small if arguments.rehearse else Sam2VideoConfig()).eval()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        sam = Sam2.from_pretrained(folder)
    sam, model = jax.tree.map(lambda x: x.astype("bfloat16"), sam), model.to(DEVICE, torch.bfloat16)
    side, click = sam.image_size, Prompt([(20, 30)])
    (pixels,) = arrays_of([(side, side, 3)], "bfloat16")
    planar = to_torch(pixels).permute(2, 0, 1)

    @jax.jit
    def step(sam: Sam2, states: Any, pixels: jax.Array, index: int) -> Any:
        prompt = jnp.array(click.points), jnp.where(index == 0, 1, -1)[None]
        features = sam.encode(pixels)
        return jax.vmap(lambda state: sam.track(state, features, index, *prompt))(states)

    print("\nA frame of SAM 2.1 tiny with a full memory, random bf16 weights.\n")
    print_header("Objects", "ms", "transformers over ours")
    for count in (1, 4):
        states = jax.vmap(sam.track_state, axis_size=count)()
        session = Sam2VideoInferenceSession(
            None, side, side, DEVICE, DEVICE, DEVICE, dtype=torch.bfloat16
        )
        for name in range(count):
            video_peer.add_prompt(model, session, name, 0, click)
        for index in range(FULL):
            states, _ = step(sam, states, pixels, index)
            model(session, frame_idx=index, frame=planar)

        def theirs(session: Any = session) -> torch.Tensor:
            session.cache.clear_all()  # Or it would not encode the frame again.
            return model(session, frame_idx=FULL, frame=planar).pred_masks

        rivals = {"jaxops": partial(step, sam, states, pixels, FULL), "transformers": theirs}
        times = race({name: partial(queued, run) for name, run in rivals.items()}, ROUNDS)
        print_row(count, *cells({name: t / QUEUED for name, t in times.items()}, ["transformers"]))


def unets(arguments: argparse.Namespace) -> None:
    """An FP8 net's results drift apart from layer to layer, so `verify` checks them instead."""
    print_header("U-Net", "ms", "plain JAX over ours")
    for name, (shape, dtype) in UNETS.items():
        net = WindowUNet.preset(jax.random.key(0), name, dtype=dtype).pack()
        (x,) = arrays_of([(32, 32, net.inputs) if arguments.rehearse else shape], "float32")
        run = jax.jit(WindowUNet.__call__, static_argnames="implementation")
        call = partial(run, net, x.astype(dtype), frame=jnp.int32(1))
        rivals = {"jaxops": call, "plain JAX": partial(call, implementation="reference")}
        times = race({name: partial(queued, run) for name, run in rivals.items()}, ROUNDS)
        print_row(name, *cells({name: t / QUEUED for name, t in times.items()}, [*PLAIN]))


def upsampling(arguments: argparse.Namespace) -> None:
    fine, coarse, count = (36, 9, 50) if arguments.rehearse else (512, 64, 30_000)
    uv = naf.points(count)
    for dtype in ("float32", "bfloat16"):
        print(f"\nNAF, {dtype}, {fine}x{fine} from {coarse}x{coarse}, {count} points.\n")
        print_header("Work", "ms", "plain JAX over ours")
        maps = [x.astype(dtype) for x in naf.maps(fine, coarse)]
        for (name, (programs, operands)), gradients in product(
            naf.ATTENTION.items(), (False, True)
        ):
            programs = [with_gradients(f, 3) if gradients else f for f in programs]
            calls = [partial(jax.jit(f), *(*maps, uv)[:operands]) for f in programs]
            times = timed(dict(zip(("jaxops", *PLAIN), calls, strict=True)))
            print_row(name + ", gradients" * gradients, *cells(times, [*PLAIN]))
        image, features = arrays_of([(fine, fine, 3), (coarse, coarse, naf.CHANNELS)], dtype)
        whole = partial(jax.jit(Naf.sample), Naf.init(jax.random.key(0)), image, features, uv)
        print_row("`Naf.sample`", *cells(timed({"jaxops": whole}), [*PLAIN]))


if __name__ == "__main__":
    steps = {"bandwidth": bandwidth, "ops": products, "deformable": deformable, "encoder": encoder}
    steps |= {"tracker": tracker, "unets": unets, "naf": upsampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--torch-compile", action="store_true")
    parsed = parser.parse_args()
    print_setup()
    print(f"{'torch':28}{torch.__version__}")
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark = True
    with torch.inference_mode():
        steps[parsed.step](parsed)
