"""Times whole models beside plain JAX and PyTorch, from the host."""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch

from benchmarks import naf
from benchmarks.gpu import plain_jax, timing
from benchmarks.gpu.timing import DEVICE, DTYPES, ON_GPU, agreeing, on_the_host, to_torch
from benchmarks.report import print_header, print_row
from benchmarks.table import with_gradients
from benchmarks.tracking import FULL
from benchmarks.windows import UNETS
from jaxops import default_implementation, ops
from jaxops.models import Naf, Prompt, Sam2, WindowUNet
from jaxops.nn import _transformer
from tests.models import clips, video_peer

PLAIN = {"plain JAX": plain_jax.namespace("xla")}
CUDNN = {"JAX, cuDNN attention": plain_jax.namespace("cudnn")} if ON_GPU else {}


def arrays_of(shapes: list[tuple[int, ...]], dtype: str) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(key, s, dtype) / 4 for key, s in zip(keys, shapes, strict=True)]


def cells(times: Mapping[str, float], names: list[str]) -> list[str]:
    """Our time, and each peer's over it."""
    ours = times["jaxops"]
    return [f"{ours * 1e3:.3g}", *(f"{times[n] / ours:.2f}" if n in times else "" for n in names)]


def with_ops(namespace: Any, implementation: Any, function: Callable, *arguments: Any) -> Any:
    """Runs a model with stand-ins for the ops. Peers get no fused block in place of those."""
    stand_ins = {name: getattr(namespace, name) for name in ops.__all__}
    fused = _transformer._FUSED_CHANNELS if namespace is ops else 0
    with (
        mock.patch.multiple(ops, **stand_ins),
        mock.patch.object(_transformer, "_FUSED_CHANNELS", fused),
        default_implementation(implementation),
    ):
        return function(*arguments)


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

    programs = {"jaxops": (ops, None), "jaxops, all native": (ops, "native")}
    programs |= {name: (namespace, None) for name, namespace in (PLAIN | CUDNN).items()}
    for images, side in [(1, 128)] if arguments.rehearse else [(1, 1024), (8, 1024)]:
        (pixels,) = arrays_of([(images, side, side, 3)], "bfloat16")
        rivals = {
            name: partial(jax.jit(partial(with_ops, *choice, type(ours).__call__)), ours, pixels)
            for name, choice in programs.items()
        }
        planar = to_torch(pixels).permute(0, 3, 1, 2)
        rivals["PyTorch"] = partial(in_torch, planar)
        if arguments.torch_compile:
            rivals["PyTorch, compiled"] = partial(torch.compile(in_torch), planar)
        times = on_the_host(agreeing("encoder", rivals))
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

    def frame(sam: Sam2, states: Any, pixels: jax.Array, index: int) -> Any:
        prompt = jnp.array(click.points), jnp.where(index == 0, 1, -1)[None]
        features = sam.encode(pixels)
        return jax.vmap(lambda state: sam.track(state, features, index, *prompt))(states)

    step, plain = jax.jit(frame), jax.jit(partial(with_ops, *PLAIN.values(), None, frame))
    print("\nA frame of SAM 2.1 tiny with a full memory, random bf16 weights.\n")
    print_header("Objects", "ms", "plain JAX over ours", "transformers over ours")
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
        rivals["plain JAX"] = partial(plain, sam, states, pixels, FULL)
        print_row(count, *cells(on_the_host(rivals), [*PLAIN, "transformers"]))


def unets(arguments: argparse.Namespace) -> None:
    """An FP8 net's results drift apart from layer to layer, so `verify` checks them instead."""
    print_header("U-Net", "ms", "plain JAX over ours")
    for name, (shape, dtype) in UNETS.items():
        net = WindowUNet.preset(jax.random.key(0), name, dtype=dtype).pack()
        (x,) = arrays_of([(32, 32, net.inputs) if arguments.rehearse else shape], "float32")
        programs = {"jaxops": WindowUNet.__call__}
        programs["plain JAX"] = plain_jax.without_kernels(WindowUNet.__call__)
        given = net, x.astype(dtype)
        rivals = {k: partial(jax.jit(f), *given, frame=jnp.int32(1)) for k, f in programs.items()}
        print_row(name, *cells(on_the_host(rivals), [*PLAIN]))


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
            times = on_the_host(agreeing(name, dict(zip(("jaxops", *PLAIN), calls, strict=True))))
            label = "dense" if operands == 3 else "at the points"
            print_row(label + ", gradients" * gradients, *cells(times, [*PLAIN]))
        image, features = arrays_of([(fine, fine, 3), (coarse, coarse, naf.CHANNELS)], dtype)
        whole = partial(jax.jit(Naf.sample), Naf.init(jax.random.key(0)), image, features, uv)
        print_row("`Naf.sample`", *cells(on_the_host({"jaxops": whole}), [*PLAIN]))


if __name__ == "__main__":
    steps = {"encoder": encoder, "tracker": tracker, "unets": unets, "naf": upsampling}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--torch-compile", action="store_true")
    parsed = parser.parse_args()
    timing.start()
    steps[parsed.step](parsed)
    sys.exit(bool(timing.failures))
