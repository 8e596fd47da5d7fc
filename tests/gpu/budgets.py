"""Usage: python -m tests.gpu.budgets CUDA_MODULE [WORD...]

Prints what can be counted of the kernels' speed on sm_90, and fails if a figure is over its budget.
Instructions and registers come from the module's disassembly, and the rest from the emulator, on
the benchmarks' shapes. Words keep only the groups whose name holds one.
"""

import sys
from functools import cache, partial
from pathlib import Path

import jax

from tests.emulator import build, counting
from tests.gpu.disassembly import cuda_kernels

# The emulator must be in place before jaxops is imported.
jax.config.update("jax_platforms", "cpu")
count = counting.install(str(build.build(build.COUNTING)))

from jaxops import default_implementation, ops  # noqa: E402
from jaxops._core.apply import samples_for  # noqa: E402
from jaxops._core.samples import Tag  # noqa: E402

SAMPLES = {str(sample): sample for sample in samples_for(Tag.GPU_TABLE | Tag.VERIFY)}
MEMORY = "attention-SAM 2's memory"
HEADS = {32: "attention-4096x4096, 8 heads of 32", 96: "attention-4096x4096, 4 heads of 96"}
GRID = "grid_sample-2x256x256x64"
DTYPES = ("bfloat16", "float32")
# A multiprocessor of an H100. Each block's shared memory costs 1 KiB more.
PROCESSORS, REGISTERS, SHARED_BYTES = 132, 2**16, 228 * 2**10


@cache
def machine_code():
    return {each.name: each for each in cuda_kernels(Path(sys.argv[1]), "-arch", "sm_90")}


def kernels(*words):
    found = [kernel for name, kernel in machine_code().items() if all(w in name for w in words)]
    assert found, words
    return found


@cache
def launches(name, dtype, gradients=False, sampled=2, **more):
    def run(*arrays):
        with default_implementation("native"):
            function = partial(SAMPLES[name].run, ops, **more)
            if not gradients:
                return function(*arrays)
            out, pull_back = jax.vjp(function, *arrays)
            return pull_back(out)

    return count(run, *SAMPLES[name].inputs(dtype), sampled=sampled)


def launch_of(kernel, *arguments, **options):
    (launch,) = (x for x in launches(*arguments, **options) if x.kernel.startswith(f"{kernel}<"))
    return launch


def per_product(counts):
    return sum(size for size, _ in counts) / sum(products for _, products in counts)


def resident_warps(launch):
    registers = -(-machine_code()[launch.kernel].registers // 8) * 8 * launch.threads
    blocks = min(REGISTERS // registers, SHARED_BYTES // (launch.shared_bytes + 2**10))
    return min(blocks * launch.threads // 32, 64)


def conflicts(launch):
    return launch.conflicts / launch.shared_requests


def sector_use(launch):
    return (launch.bytes_read + launch.bytes_written) / (32 * launch.sectors)


def at_most(what, figures, budget):
    return what, max(figures), "at most", budget, max(figures) <= budget


def at_least(what, figures, budget):
    return what, min(figures), "at least", budget, min(figures) >= budget


def attention_forward():
    memory = [launch_of("AttentionKernel", MEMORY, dtype) for dtype in DTYPES]
    yield at_least("Blocks on SAM 2's memory attention", [x.blocks for x in memory], 264)
    # A bf16 instruction does 16 x 8 x 16 multiply-adds.
    done = memory[0].in_all(memory[0].products) * 2048
    yield at_most("Its products, over those needed", [done / SAMPLES[MEMORY].macs], 1.05)
    moved = memory[0].in_all(memory[0].bytes_read + memory[0].bytes_written)
    yield at_most("Its blocks' reads and writes in bf16, GB", [moved / 1e9], 1.25)
    unmasked = launch_of("AttentionKernel", MEMORY, "bfloat16", key_valid=None)
    yield at_most("Its reads with `key_valid`, over none", [memory[0].reads / unmasked.reads], 1.15)
    every = memory + [launch_of("AttentionKernel", x, t) for x in HEADS.values() for t in DTYPES]
    yield from _common(every, 8)


def attention_backward():
    found = {
        (name, dtype): launch_of("AttentionGradientKernel", name, dtype, gradients=True)
        for name in HEADS.values()
        for dtype in DTYPES
    }
    products = [
        x.in_all(x.products) * (2048 if dtype == "bfloat16" else 1024) / (SAMPLES[name].macs / 2)
        for (name, dtype), x in found.items()
    ]
    yield at_most("Products, at widths 32 and 96", products, 7)
    # The shortest loop with all four products is the unmasked one. A narrow TF32 product is rolled.
    loops = [
        next(loop for loop in x.product_loops() if loop[1] >= 64)
        for x in kernels("AttentionGradientKernel", ",false>")
        if "float" not in x.name
    ]
    yield at_most("Instructions an `HMMA`, unmasked loop", [per_product([x]) for x in loops], 20)
    yield from _common(found.values(), 8)


def tf32_products():
    staged = [x for x in kernels("<TF32") if not x.name.startswith("CheckKernel")]
    yield at_most("Instructions an `HMMA`", [per_product(x.product_blocks()) for x in staged], 6)
    every = [
        launch_of("Gemm", "linear-65536x96x384, norm, GELU", "float32"),
        launch_of("MlpKernel", "mlp-65536x64", "float32"),
    ]
    yield from _common(every, 16, most_conflicts=0)


def window_block():
    loops = [
        loop
        for element in ("F16", "BF16", "TF32", "WideE4M3")
        for loop in machine_code()[f"WindowKernel<{element}>"].innermost_product_loops()
    ]
    yield at_most("Instructions an `HMMA`, product loops", [per_product([x]) for x in loops], 4)
    timed = [str(x) for x in samples_for(Tag.GPU_TABLE) if x.op == "window_block"]
    every = [launch_of("WindowKernel", x, dtype) for x in timed for dtype in ("float16", "float32")]
    yield from _common(every, 8, most_conflicts=0)
    stages = [str(x) for x in samples_for(Tag.VERIFY) if x.op == "window_block"]
    every = [launch_of("WindowKernel", x, dtype) for x in stages for dtype in DTYPES]
    yield at_most("Bank conflicts, with a U-Net's stages", [x.conflicts for x in every], 0)


def sorting():
    blocks = [
        launch.blocks
        for name in (
            "deformable_attention-1 x 22223 queries",
            "neighborhood_sample-30,000 points",
            GRID,
        )
        for launch in launches(name, "bfloat16", gradients=True, sampled=0)
        if launch.kernel.startswith(("KeyKernel", "DigitKernel", "ScanKernel"))
    ]
    yield at_least("Blocks of any pass, for one item", blocks, PROCESSORS)


def sampling():
    names = GRID, "roi_align-1,000 boxes", "deform_conv2d-3x3, 100x152x128"
    own = ("GridBody", "SlopeKernel", "ScatterKernel", "Align", "DeformProblem")
    every = [
        launch
        for name in names
        for launch in launches(name, "bfloat16", gradients=True, sampled=0)
        if any(word in launch.kernel for word in own)
    ]
    yield at_least("Blocks of any kernel", [x.blocks for x in every], 119)
    others = [x for x in every if "DeformProblem" not in x.kernel]
    yield at_least("Warps on a multiprocessor", list(map(resident_warps, others)), 16)
    forward = [launches(name, "bfloat16")[0] for name in names]
    yield at_least("The same, in `deform_conv2d`'s product", [resident_warps(forward[-1])], 8)
    yield at_least("Share of the sectors' bytes used, forward", list(map(sector_use, forward)), 0.7)
    (nms,) = (
        x for x in launches("nms-600 boxes", "float32", sampled=999) if "Suppress" in x.kernel
    )
    yield at_most("Bank conflicts a request, in `nms`", [conflicts(nms)], 0.07)


def neighborhoods():
    plain, dilated = (f"neighborhood_attention-8x56x56, {x}" for x in ("7x7", "dilated, bias"))
    every = [launch_of("NeighborhoodKernel", name, "bfloat16") for name in (plain, dilated)]
    yield at_least("Blocks", [x.blocks for x in every], 2 * PROCESSORS)
    yield from _common(every[:1], 8)
    yield at_most("Bank conflicts, dilated with a bias", [conflicts(every[1])], 0.07)
    # Each lane reads its own entries of the bias.
    yield at_least("Share of the sectors' bytes used, likewise", [sector_use(every[1])], 0.85)


def _common(every, least_warps, most_conflicts=0.07):
    yield at_most("Bank conflicts a request", list(map(conflicts, every)), most_conflicts)
    yield at_least("Share of the sectors' bytes used", list(map(sector_use, every)), 0.9)
    yield at_least("Warps on a multiprocessor", list(map(resident_warps, every)), least_warps)


GROUPS = {
    "Attention forward": attention_forward,
    "Attention backward": attention_backward,
    "TF32 products": tf32_products,
    "Window block": window_block,
    "Sampling": sampling,
    "Neighbourhoods": neighborhoods,
    "Sorting": sorting,
}


def main(words):
    print("| Kernel | Count | Worst | Budget |\n|---|---|---|---|")
    failures = 0
    for name, group in GROUPS.items():
        if words and not any(word in name for word in words):
            continue
        for what, figure, side, budget, holds in group():
            missed = "" if holds else ", MISSED"
            print(f"| {name} | {what} | {figure:.3g} | {side} {budget}{missed} |", flush=True)
            failures += not holds
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main(sys.argv[2:]))
