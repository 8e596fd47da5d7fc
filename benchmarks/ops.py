"""The rows of single ops, which are their samples tagged `CPU_TABLE`."""

from functools import partial

import jax

from benchmarks import plain_torch
from benchmarks.table import Job, tensors, with_gradients, with_torch_gradients
from jaxops import ops
from jaxops._core.apply import samples_for
from jaxops._core.device import Device
from jaxops._core.samples import Sample, Tag


def rows(table: Tag) -> dict[str, tuple[Sample, bool]]:
    """For each label, the sample and whether its gradients are timed. An op needs a kernel here."""
    found, kernels = {}, Device.default().library.kernels
    for sample in filter(lambda sample: sample.op in kernels, samples_for(table)):
        found[label := f"{sample.op} {sample.label}"] = sample, False
        if Tag.GRADIENTS in sample.tags:
            found[f"{label}, gradients"] = sample, True
    return found


def job(sample: Sample, gradients: bool, scale: int) -> Job:
    sample = sample.grown(scale)
    arrays, ours = tuple(jax.device_put(sample.inputs())), partial(sample.run, ops)

    def peers() -> dict:
        if not plain_torch.takes(sample):
            return {}
        bind = with_torch_gradients if gradients else partial
        return {"PyTorch": bind(partial(sample.run, plain_torch), *tensors(arrays))}

    flops = 2 * sample.macs * (3 if gradients else 1)
    return Job(with_gradients(ours) if gradients else ours, arrays, flops, peers)


WORK = {label: partial(job, *row) for label, row in rows(Tag.CPU_TABLE).items()}
