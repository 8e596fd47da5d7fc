"""A small picture with two objects, which the tests save in many forms."""

import numpy as np

_Y, _X = np.indices((96, 128))
DISC = np.hypot(_X - 40, _Y - 40) < 22
SQUARE = (abs(_X - 100) < 14) & (abs(_Y - 66) < 14)
LABELS = (DISC + 2 * SQUARE).astype("uint8")
PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0]  # As DAVIS and Pascal VOC start theirs.

RGB = np.stack([2 * _X, 2 * _Y, 255 - _X - _Y], -1).astype("uint8")
RGB[DISC], RGB[SQUARE] = 255, (30, 200, 60)
GREY = RGB[..., 2]
FRAMES = np.stack([np.roll(RGB, 3 * index, 1) for index in range(40)])


def as_rgb(grey):
    return np.stack([grey] * 3, -1)


def mean_error(got, want):
    assert np.shape(got) == np.shape(want)
    return abs(np.asarray(got, "f4") - want).mean()


def as_hdr(rgb, transfer):
    """The 16-bit BT.2100 signal, PQ (16) or HLG (18), with white at 203 nits."""
    srgb = rgb / 255
    light = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    light = light @ [[0.6274, 0.0691, 0.0164], [0.3293, 0.9195, 0.088], [0.0433, 0.0114, 0.8956]]
    if transfer == 16:
        power = (light * 203 / 10_000) ** (2610 / 16384)
        signal = ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    else:
        shown = light * 203 / 1000
        scene = shown * (shown @ [0.2627, 0.678, 0.0593])[..., None] ** (-1 / 6)
        upper = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), upper)
    return np.rint(signal * 65535).astype("uint16")
