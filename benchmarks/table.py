"""What a row of the table is, and how it is measured."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from tqdm import tqdm

from benchmarks.report import THREADS, describe_machine, print_header, print_row
from jaxops import default_implementation, ops
from jaxops._core.accuracy import relative_error
from jaxops._core.timing import race

Call: TypeAlias = Callable[[], Any]
Rates: TypeAlias = tuple[float, ...]


@dataclass
class Job:
    """`function(*arguments)` is jitted, and runs with the default implementation.

    Attributes:
      flops: Two for each multiply-add of its products, done the direct way and only once.
      peers: Makes the rivals that are not JAX.
      plain: The rival in plain JAX, if it is not `function` on the references; False for none.
      whole: Is timed in place of the jitted function, for a job with work on the host.
      view: From a rival's name and its result to what is compared.
      tolerance: For the relative error of a peer's result.
      other_size: What its growth is measured against: ten times this job, or a tenth.
    """

    function: Callable
    arguments: tuple
    flops: float = 0
    peers: Callable[[], dict[str, Call]] = dict
    plain: Any = None
    whole: Call | None = None
    view: Callable[[str, Any], Any] = lambda _, result: result
    tolerance: float = 1e-4
    other_size: float = 10


Work: TypeAlias = Mapping[str, Callable[[Any], Job]]  # From a label, and a factor on the size.
_rng = np.random.default_rng(0)


def normal(*shape: int, scale: float = 1) -> jax.Array:
    return jax.device_put(_rng.standard_normal(shape, "f4") * np.float32(scale))


def tensors(tree: Any) -> Any:
    return jax.tree.map(lambda x: torch.tensor(np.asarray(x)), tree)


def with_gradients(function: Callable, count: int | None = None) -> Callable:
    """Forward and backward, to the first `count` arguments. The result is its own cotangent."""

    def run(*arguments: Any) -> Any:
        out, pull_back = jax.vjp(function, *arguments)
        return pull_back(out)[:count]

    return run


def with_torch_gradients(function: Callable, *arguments: Any) -> Call:
    leaves = [x.requires_grad_() for x in jax.tree.leaves(arguments)]

    @torch.enable_grad()
    def run() -> Any:
        out = function(*arguments)
        return torch.autograd.grad(out, leaves, out.detach())

    return run


def with_compiled(name: str, function: Callable, bind: Callable[[Callable], Call]) -> dict:
    """A peer in PyTorch, eager and compiled. `bind` gives either one its arguments."""
    torch.compiler.reset()  # Or later rows would pass the limit on recompiling one function.
    compiled = torch.compile(function, dynamic=False, options={"freezing": True})
    return {name: bind(function), "`torch.compile`": bind(compiled)}


def in_bf16(label: str, make: Callable[[Any], Job]) -> Work:
    """Two rows for a job whose second argument becomes bf16, if the processor has bf16 products.

    One is beside the job as it was, and the other beside its PyTorch peer under autocast.
    """

    def narrowed(beside: str, scale: Any) -> Job:
        job = make(scale)

        def peers() -> dict[str, Call]:
            if beside == "f32":
                return {"jaxops in f32": partial(jax.jit(job.function), *job.arguments)}
            run = torch.autocast("cpu", torch.bfloat16)(job.peers()["PyTorch"])
            return with_compiled("PyTorch", run, lambda each: lambda: widened(each()))

        def widened(results: Any) -> Any:  # NumPy does not take PyTorch's bf16.
            return jax.tree.map(torch.Tensor.float, results)

        first, pixels, *rest = job.arguments
        arguments = first, pixels.astype(jnp.bfloat16), *rest
        return Job(job.function, arguments, job.flops, peers, plain=False, tolerance=0.1)

    flags = Path("/proc/cpuinfo").read_text().split()
    rivals = ("f32", "bf16") if {"avx512_bf16", "bf16"} & {*flags} else ()
    return {f"{label}, bf16, beside {beside}": partial(narrowed, beside) for beside in rivals}


def _compile(function: Callable, arguments: tuple, choice: Any = None) -> Any:
    with default_implementation(choice):
        return jax.jit(function).lower(*arguments).compile()


def _rates() -> Rates:
    """The best FLOP/s of a large product, and the best bytes/s read and written by a copy."""
    a, b, large = normal(4096, 1024), normal(1024, 1024), normal(2**25)
    left, right, source = tensors((a, b, large))
    product, copy = torch.empty_like(left), torch.empty_like(source)
    rivals = {"PyTorch": lambda: torch.mm(left, right, out=product)}
    for name, function in {"XLA": jnp.matmul, "jaxops": ops.linear}.items():
        rivals[name] = partial(_compile(function, (a, b)), a, b)
    rate = 2 * a.size * 1024 / min(race(rivals, 4).values())
    return rate, 2 * large.nbytes / race({"copy": lambda: copy.copy_(source)}, 4)["copy"]


def _check(job: Job, ours: Call, peers: Mapping[str, Call]) -> None:
    def sample(name: str, run: Call) -> list[np.ndarray]:
        arrays = map(np.asarray, jax.tree.leaves(job.view(name, run())))
        return [x.ravel()[:: 7 if x.size > 2**24 else 1].copy() for x in arrays]

    want = sample("jaxops", ours)
    for name, peer in peers.items():
        errors = [relative_error(*pair) for pair in zip(sample(name, peer), want, strict=True)]
        if not np.max(errors) <= job.tolerance:
            raise SystemExit(f"{name} does not compute what jaxops does: the errors are {errors}.")


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _temporaries(program: Any) -> str:
    return f"{program.memory_analysis().temp_size_in_bytes / 1e6:.0f}"


def _growth(make: Callable[[Any], Job], job: Job, ours: Call) -> float:
    other = make(job.other_size)
    jax.block_until_ready(other.arguments)
    run = other.whole or partial(_compile(other.function, other.arguments), *other.arguments)
    own, others = race(
        {"own": ours, "other": run}, 3, patience=4, is_warm=job.other_size > 1
    ).values()
    return others / own if job.other_size > 1 else own / others


def _rivals(job: Job, program: Any) -> tuple[Call, dict[str, Call], str]:
    """Ours and the peers, which are checked against it. Last come the temporaries of JAX's."""
    ours, peers = job.whole or partial(program, *job.arguments), job.peers()
    memory = _temporaries(program)
    if 'custom_call_target="jaxops_' not in program.as_text():
        peers["the kernel"] = partial(
            _compile(job.function, job.arguments, "native"), *job.arguments
        )
    elif job.plain is not False:
        plain = _compile(job.plain or job.function, job.arguments, "reference")
        peers["plain JAX"] = partial(plain, *job.arguments)
        memory += f" ({_temporaries(plain)})"
    _check(job, ours, peers)
    return ours, peers, memory


def _measure(make: Callable[[Any], Job], with_growth: bool) -> tuple[list[str], Rates, list[str]]:
    """The cells before the share, the rates that the job reached, and the cells after it."""
    job = make(1)
    jax.clear_caches()
    start = time.perf_counter()
    program = _compile(job.function, job.arguments)
    compile_time = time.perf_counter() - start
    ours, peers, memory = _rivals(job, program)

    # In pairs: after a rival has freed gigabytes, the next one's pages come in slowly.
    def beside(name: str, rounds: int, patience: float) -> list[float]:
        return [*race({"": ours, name: peers[name]}, rounds, patience, is_warm=True).values()]

    pairs = {name: beside(name, 3, 2) if len(peers) > 1 else [1.0, 1.0] for name in peers}
    settled = set()
    while (closest := min(pairs, key=lambda name: pairs[name][1] / pairs[name][0])) not in settled:
        pairs[closest] = beside(closest, 7, 20)
        settled.add(closest)
    own, best = pairs[closest]
    sizes = program.memory_analysis()
    moved = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    peers.clear()
    speed = [
        _figure(1e3 * own),
        ", ".join(f"{name} {_figure(1e3 * pair[1])}" for name, pair in pairs.items()),
        f"{best / own:.2f}",
    ]
    growth = [f"{_growth(make, job, ours):.1f}"] if with_growth else []
    return speed, (job.flops / own, moved / own), [memory, f"{compile_time:.2f}", *growth]


def rehearse(work: Work) -> None:
    """Runs each row and its peers once, and checks that they agree."""
    torch.compiler.set_stance("force_eager")  # Compiling would take minutes.
    torch.set_grad_enabled(False)
    for label, make in work.items():
        job = make(1)
        _, peers, _ = _rivals(job, _compile(job.function, job.arguments))
        print(f"{label}: agrees with {', '.join(peers)}", flush=True)


def print_table(work: Work, with_growth: bool) -> None:
    torch.set_num_threads(THREADS)
    torch.set_grad_enabled(False)
    describe_machine("torch", "transformers", "onnxruntime", "openvino")
    names = "ms", "Peers, ms", "Ratio", "Share", "Temporaries, MB", "Compile, s"
    rates: Rates = (0.0, 0.0)
    rows, due = {}, 0.0
    try:
        for label, make in tqdm(work.items(), unit="row"):
            if time.monotonic() > due:  # A shared machine may have been slow when they were taken.
                rates = tuple(map(max, rates, _rates()))
                due = time.monotonic() + 45
            rows[label] = _measure(make, with_growth)
    finally:
        print_header("Work", *names, *["Growth"] * with_growth)
        for label, (speed, reached, costs) in rows.items():
            share, bound = max((reached[0] / rates[0], "GEMM"), (reached[1] / rates[1], "copy"))
            print_row(label, *speed, f"{share:.0%} {bound}", *costs)
        gemm, copy = np.divide(rates, 1e9)
        print(f"\nThe best GEMM rate was {gemm:.0f} GFLOP/s, and copy {copy:.0f} GB/s.")
