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
from benchmarks.gpu import plain_jax
from benchmarks.ops import rows
from benchmarks.report import print_header, print_row
from benchmarks.table import with_gradients, with_torch_gradients
from benchmarks.tracking import FULL
from benchmarks.windows import UNETS
from jaxops import default_implementation, ops
from jaxops._core.accuracy import relative_error
from jaxops._core.samples import Sample, Tag
from jaxops._core.timing import race
from jaxops.cli._info import print_setup
from jaxops.models import Naf, Prompt, Sam2, WindowUNet
from jaxops.models.sam2 import _encoder
from tests.models import clips, video_peer

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"
QUEUED = 20 if ON_GPU else 1  # Calls per wait, so that the device never idles between them.
ROUNDS = 5 if ON_GPU else 1
DTYPES = ("bfloat16", "float32") if ON_GPU else ("float32",)  # bf16 peers crawl on a CPU.
PLAIN = {"plain JAX": plain_jax.namespace("xla")}
CUDNN = {"JAX, cuDNN attention": plain_jax.namespace("cudnn")} if ON_GPU else {}


def to_torch(x: jax.Array) -> torch.Tensor:
    return torch.tensor(np.asarray(x.astype("f4"))).to(DEVICE, getattr(torch, x.dtype.name))


def excerpt(result: Any) -> np.ndarray:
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
    want, able = excerpt(run()), {ours: run}
    for name, run in others:
        try:
            error = relative_error(excerpt(run()), want)
        except (RuntimeError, NotImplementedError, ValueError) as reason:
            print(f"{name} did not run: {str(reason).splitlines()[0]}")
            continue
        if not error < 0.05:
            raise SystemExit(f"{name} and {ours} differ by {error:.2g}.")
        able[name] = run
    queues = {name: partial(queued, run) for name, run in able.items()}
    times = race(queues, ROUNDS, is_warm=True)
    return {name: seconds / QUEUED for name, seconds in times.items()}


def arrays_of(shapes: list[tuple[int, ...]], dtype: str) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, s, dtype) / 4 for key, s in zip(keys, shapes, strict=True)]


def native(function: Callable, *arrays: jax.Array) -> jax.Array:
    with default_implementation("native"):
        return function(ops, *arrays)


def time_op(sample: Sample, gradients: bool, dtype: str, peers: Mapping) -> dict[str, float]:
    arrays = jax.device_put(sample.inputs(dtype))
    programs = {"jaxops": partial(native, sample.run)}
    programs |= {name: partial(sample.run, namespace) for name, namespace in peers.items()}
    rivals = {
        name: partial(jax.jit(with_gradients(program) if gradients else program), *arrays)
        for name, program in programs.items()
    }
    if plain_torch.takes(sample):
        bind = with_torch_gradients if gradients else partial
        rivals["PyTorch"] = bind(partial(sample.run, plain_torch), *map(to_torch, arrays))
    return timed(rivals)


def rows_of(step: str) -> dict[str, tuple[Sample, bool]]:
    def step_of(sample: Sample) -> str:
        return "deformable" if "deformable" in sample.op else "ops" if sample.macs else "bandwidth"

    return {label: row for label, row in rows(Tag.GPU_TABLE).items() if step_of(row[0]) == step}


def bytes_of(arrays: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def cells(times: Mapping[str, float], names: list[str]) -> list[str]:
    """Our time, and each peer's over it."""
    ours = times["jaxops"]
    return [f"{ours * 1e3:.3g}", *(f"{times[n] / ours:.2f}" if n in times else "" for n in names)]


def bandwidth(arguments: argparse.Namespace) -> None:
    """Each sample is grown until its first array is too large for any cache."""
    peers, size = [*PLAIN, "PyTorch"], 2**20 if arguments.rehearse else 2**28
    for dtype in DTYPES:
        (x,) = arrays_of([(size // jnp.dtype(dtype).itemsize,)], dtype)
        copies = {"JAX": partial(jax.jit(jnp.copy), x), "PyTorch": to_torch(x).clone}
        copy_rate = 2 * size / min(timed(copies).values())
        print(f"\n{dtype}, {size >> 20} MiB. A copy moves {copy_rate / 1e9:.0f} GB/s.\n")
        print_header("Op", "Share of that", "ms", *(f"{name} over ours" for name in peers))
        for label, (sample, gradients) in rows_of("bandwidth").items():
            sample = sample.grown(-(-size // bytes_of(sample.types(dtype)[0])))
            function, types = partial(sample.run, ops), sample.types(dtype)
            results = jax.eval_shape(with_gradients(function) if gradients else function, *types)
            times = time_op(sample, gradients, dtype, PLAIN)
            share = bytes_of((types, results)) / times["jaxops"] / copy_rate
            print_row(label, f"{share:.0%}", *cells(times, peers))


def products(arguments: argparse.Namespace) -> None:
    peers, images = [*PLAIN, *CUDNN, "PyTorch"], 1 if arguments.rehearse else 8
    for dtype in DTYPES:
        print(f"\n{images} times each batch, {dtype}, with TF32 allowed to all.\n")
        print_header("Op", "Default", "ms", *(f"{name} over ours" for name in peers))
        for label, (sample, gradients) in rows_of("ops").items():
            sample = sample.grown(images)
            function = partial(sample.run, ops)
            program = jax.jit(with_gradients(function) if gradients else function)
            lowered = program.lower(*sample.types(dtype)).as_text()
            default = "kernel" if "custom_call @jaxops_" in lowered else "plain JAX"
            fused = CUDNN if "attention" in label and dtype != "float32" else {}
            times = time_op(sample, gradients, dtype, PLAIN | fused)
            print_row(label, default, *cells(times, peers))


def deformable(arguments: argparse.Namespace) -> None:
    for dtype in DTYPES:
        print(f"\nDeformable attention, {dtype}.\n")
        print_header("Work", "ms", "plain JAX over ours")
        for label, (sample, gradients) in rows_of("deformable").items():
            print_row(label, *cells(time_op(sample, gradients, dtype, PLAIN), [*PLAIN]))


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
    for dtype in DTYPES:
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
    with torch.no_grad():
        steps[parsed.step](parsed)
