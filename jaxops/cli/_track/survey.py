"""A first look at the source, which finds a mistake now and not after hours of tracking."""

import itertools
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from jaxops.cli._track.journal import checksum
from jaxops.cli._track.mask_folder import not_a_mask
from jaxops.cli._track.objects import Objects
from jaxops.media._frames import Frame, Source
from jaxops.media._raster import CutOffError
from jaxops.models.sam2._checks import ENCODER_STRIDE
from jaxops.models.sam2._pictures import to_video_model
from jaxops.models.sam2._state import POINTER_REACH

_LONG_CLIP = POINTER_REACH + 1  # From this many frames on, the model treats every length alike.


@dataclass(frozen=True)
class Survey:
    """`length` is the tracker's option. `checksum` is of the first frame that may have a mask."""

    size: tuple[int, int]
    length: int | None
    checksum: int


def survey(source: Source, objects: Objects, in_the_way: Path | None) -> Survey:
    """`in_the_way` is a user's file that has the name of a frame's mask."""
    last = max(objects.prompts, default=0)
    blocked = -1 if in_the_way is None else int(in_the_way.stem)
    count, size, mark = 0, (0, 0), 0
    if source.files and last >= len(source.files):
        raise _no_such_frame(source, last, len(source.files))
    try:
        with closing(source.decode()) as frames:
            for frame in itertools.islice(frames, max(_LONG_CLIP, last + 1, blocked + 1)):
                if count in objects.prompts and not isinstance(frame, Frame):
                    remedy = "Mend it, or prompt on another with --frame."
                    raise ValueError(f"{source.damaged(count, frame)} {remedy}")
                is_prompted = count in objects.prompts or objects.phrases
                if is_prompted and not any(size) and isinstance(frame, Frame):
                    size, mark = frame.pixels.shape[:2], checksum(frame.pixels)
                count += 1
    except CutOffError:
        if last >= count:
            raise
    if last >= count:
        raise _no_such_frame(source, last, count)
    if not any(size):
        raise ValueError(f"None of the first {count} frames of {source.path} can be decoded.")
    if in_the_way and blocked < count:
        raise not_a_mask(in_the_way)
    _check_prompts(objects, size)
    return Survey(size, count if count < _LONG_CLIP else None, mark)


def _no_such_frame(source: Source, index: int, count: int) -> ValueError:
    return ValueError(f"There is no frame {index}: {source.path} has {count}, from 0.")


def _check_prompts(objects: Objects, size: tuple[int, int]) -> None:
    for file, (height, width) in objects.mask_files.items():
        if (height, width) != size:
            raise ValueError(
                f"{file} is {width} x {height} pixels, but the frames are {size[1]} x {size[0]}."
            )
    for prompts in objects.prompts.values():
        for prompt in prompts.values():
            to_video_model(prompt, size, ENCODER_STRIDE)
