"""What the faster settings cost: `python -m benchmarks.accuracy [int8] [backbones] [tracking]`."""

import sys
from functools import partial

import numpy as np
from skimage import color, data

from benchmarks import sam2
from benchmarks.report import describe_machine, print_header, print_row
from benchmarks.runtimes import on_onnx_runtime
from jaxops import nn
from jaxops._core.accuracy import relative_error
from jaxops._core.timing import race
from jaxops.media._pixels import to_pixels
from jaxops.models import Dinov2, EncodedImage, Prompt, Sam2, Sam2Features, Swin
from tests.models import clips, scenes

PHOTOS = ("astronaut", "camera", "chelsea", "coffee", "coins", "retina", "rocket", "motorcycle")


def _photo(name: str) -> np.ndarray:
    photo = data.stereo_motorcycle()[0] if name == "motorcycle" else getattr(data, name)()
    return color.gray2rgb(photo) if photo.ndim == 2 else photo


def _prompts(height: int, width: int) -> dict[str, Prompt]:
    """They take no notice of the picture, so many are ambiguous: 16 clicks, and 4 boxes."""
    size = np.array([width, height])
    clicks = [((np.array(cell) + 0.5) * size / 4).astype(int) for cell in np.ndindex(4, 4)]
    corners = [(np.array(cell) * 0.3 + 0.1) * size for cell in np.ndindex(2, 2)]
    boxes = [np.r_[corner, corner + size / 2].astype(int) for corner in corners]
    named = {f"click {x},{y}": Prompt([(x, y)]) for x, y in clicks}
    return named | {f"box {','.join(map(str, box))}": Prompt(box=box) for box in boxes}


def int8() -> None:
    """Only the encoders differ. One f32 decoder makes all the masks."""
    sam, fast = (Sam2.from_pretrained(scenes.TINY, int8=flag) for flag in (False, True))
    session = on_onnx_runtime(sam2.onnx_file_in_int8())

    def by_onnx_runtime(photo: np.ndarray) -> EncodedImage:
        maps = session(sam2.planar(to_pixels(photo, 1024)[None]).numpy())
        maps = (x.reshape(side, side, -1) for x, side in zip(maps, (256, 128, 64), strict=True))
        return EncodedImage(Sam2Features(*maps), photo.shape[:2])

    rivals = {"jaxops": fast.encode_image, "ONNX Runtime": by_onnx_runtime}
    overlaps: dict[str, dict[str, float]] = {name: {} for name in rivals}
    errors: dict[str, list[float]] = {name: [] for name in rivals}
    for title in PHOTOS:
        photo = _photo(title)
        exact, prompts = sam.encode_image(photo), _prompts(*photo.shape[:2])
        want = sam.segment_objects(exact, [*prompts.values()])
        for name, encode in rivals.items():
            encoded = encode(photo)
            errors[name].append(relative_error(encoded.features.coarse, exact.features.coarse))
            got = sam.segment_objects(encoded, [*prompts.values()])
            for label, a, b in zip(prompts, got, want, strict=True):
                is_empty = not (a.masks.any() or b.masks.any())
                overlaps[name][f"{title}, {label}"] = is_empty or scenes.iou(a.masks, b.masks)
    names = "Prompts", "Median IoU", "Mean", "Under 0.9", "Error of features", "The worst three"
    print_header("int8", *names)
    for name, found in overlaps.items():
        values = np.array([*found.values()])
        worst = "; ".join(f"{found[key]:.2f} ({key})" for key in sorted(found, key=found.get)[:3])
        figures = f"{np.median(values):.4f}", f"{values.mean():.4f}", (values < 0.9).sum()
        print_row(name, len(values), *figures, f"{np.median(errors[name]):.3f}", worst)


def backbones() -> None:
    pixels = np.stack([to_pixels(_photo(title), 224) for title in PHOTOS])
    names = {Dinov2: "facebook/dinov2-small", Swin: "microsoft/swin-tiny-patch4-window7-224"}
    print_header("Model", "Error of features", "The time in f32 over that in int8")
    for kind, name in names.items():
        loaded = {flag: kind.from_pretrained(name, int8=flag) for flag in (False, True)}
        runs = {flag: partial(nn.pack_int8(model), pixels) for flag, model in loaded.items()}
        error, times = relative_error(runs[True]().features, runs[False]().features), race(runs, 7)
        print_row(name, f"{error:.3f}", f"{times[False] / times[True]:.2f}")


def tracking() -> None:
    """Both objects of the test clip, beside their masks with the default settings."""
    settings = {"f32": (False, 1024), "int8": (True, 1024), "size 512": (False, 512)}
    exact: list[dict] = []
    print_header("Tracking", "Object", "Median IoU", "Least IoU", "Other verdicts")
    for label, (int8, size) in settings.items():
        tracker = Sam2.from_pretrained(scenes.TINY, int8=int8).tracker(size=size)
        frames = enumerate(clips.photo_clip())
        found = [tracker.step(frame, None if i else clips.PHOTO_PROMPTS) for i, frame in frames]
        for name in clips.PHOTO_PROMPTS if exact else ():
            pairs = [(a[name], b[name]) for a, b in zip(found, exact, strict=True)]
            overlaps = [scenes.iou(a, b) for a, b in pairs if a.any() and b.any()]
            differing = f"{sum(a.any() != b.any() for a, b in pairs)} of {len(pairs)}"
            print_row(label, name, f"{np.median(overlaps):.3f}", f"{min(overlaps):.3f}", differing)
        exact = exact or found


if __name__ == "__main__":
    describe_machine("onnxruntime")
    for part in sys.argv[1:] or ("int8", "backbones", "tracking"):
        {"int8": int8, "backbones": backbones, "tracking": tracking}[part]()
        print()
