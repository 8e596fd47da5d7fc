"""Samples of `to_fp8`. No tolerance means anything for it, so its tests compare every code."""

from jaxops._core.samples import BENCHMARK, VERIFY, Tag, batch, normal, sample

TO_FP8 = {
    VERIFY | Tag.FP8: [sample("to_fp8", "saturating", x=normal(90, 77, scale=256))],
    BENCHMARK | Tag.FP8: [sample("to_fp8", "65536x96", x=batch(65536, 96))],
}
