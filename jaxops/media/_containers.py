"""What each kind of video file can tell about its frames' times, and about being cut off."""

import math
import re
import struct
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

USUAL_RATE = 25  # In frames a second, for a source that states none.
_SLACK = 3  # By how many frames a whole video may fall short of its stated duration.
_STATE_THEIR_DURATION = {"flv", "matroska", "mov", "mxf"}  # For others, FFmpeg estimates one.
_UNKNOWN_AVI_LENGTH = 2**30  # What FFmpeg writes where it cannot go back to the header.
_ASF_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le
_ASF_STREAMED = 1  # Among that object's flags.


def _format(container: Any) -> str:
    return container.format.name.partition(",")[0]


def has_timestamps(container: Any) -> bool:
    """An AVI says only when each frame is decoded, and not when it is shown."""
    return _format(container) != "avi"


@dataclass
class Extent:
    """How far the packets of one stream reach, in seconds."""

    first: float = math.inf
    end: float = -math.inf
    count: int = 0

    def add(self, packet: Any) -> None:
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            self.first = min(self.first, float(stamp * packet.time_base))
            self.end = max(self.end, float((stamp + (packet.duration or 0)) * packet.time_base))
            self.count += 1


def _is_shorter_than_its_asf_header(path: Path) -> bool:
    """FFmpeg gives no duration for such a file, but neither does it for one that was streamed."""
    with path.open("rb") as file:
        properties = file.read(2**16).partition(_ASF_FILE_PROPERTIES)[2].ljust(76, b"\0")
    size, flags = struct.unpack_from("<24xQ40xI", properties)
    return not flags & _ASF_STREAMED and path.stat().st_size < size


def is_cut_off(path: Path, container: Any, stream: Any, extents: list[Extent]) -> bool:
    name, own = _format(container), extents[stream.index]
    if name == "avi":  # FFmpeg shortens its duration, in frames, if the file is short of its size.
        return (stream.duration or math.inf) < stream.frames < _UNKNOWN_AVI_LENGTH
    if name == "asf":
        return container.duration is None and _is_shorter_than_its_asf_header(path)
    if name not in _STATE_THEIR_DURATION or not own.count:
        return False
    slack = _SLACK * max((own.end - own.first) / own.count, 1 / USUAL_RATE)
    if stream.duration:
        return own.end + slack < stream.duration * stream.time_base
    if clock := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        return own.end + slack < 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    # The container's own duration may be that of its sound.
    return max(extent.end for extent in extents) + slack < (container.duration or 0) / 1e6
