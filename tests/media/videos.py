from fractions import Fraction

import av
import numpy as np

_PIXEL_FORMATS = {"libx264rgb": "rgb24", "png": "rgb24", "mjpeg": "yuvj420p"}


def write_video(
    path, frames, codec="libx264rgb", turn=None, options=None, times=None, stream=None, **container
):
    """Lossless and at 10 frames a second, unless told otherwise.

    Args:
      frames: RGB arrays, or PyAV's frames.
      turn: Degrees anticlockwise, and two mirrorings.
      times: Of each frame, in seconds.
      stream: Attributes of the codec's context, and its `rate`.
    """
    frames = [
        x if isinstance(x, av.VideoFrame) else av.VideoFrame.from_ndarray(np.array(x), "rgb24")
        for x in frames
    ]
    attributes = {"pix_fmt": _PIXEL_FORMATS.get(codec, "yuv420p"), "rate": 10, **(stream or {})}
    attributes |= {"height": frames[0].height, "width": frames[0].width}
    with av.open(f"file:{path}", "w", options=container) as file:
        options = {"crf": "0"} if options is None else options
        video = file.add_stream(codec, attributes.pop("rate"), options)
        for name, value in attributes.items():
            setattr(video.codec_context, name, value)
        if turn:
            video.set_display_rotation(*turn)
        for index, frame in enumerate(frames):
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            file.mux(video.encode(frame))
        file.mux(video.encode())
    return path


def copy_packets(source, path, container=None, from_key_frame=1):
    """Copies a video without encoding it again, as a lossless cutter does."""
    with av.open(source) as whole, av.open(path, "w", container) as part:
        stream, keys = part.add_stream_from_template(whole.streams.video[0]), 0
        for packet in whole.demux():
            keys += packet.is_keyframe
            if packet.size and keys >= from_key_frame:
                packet.stream = stream
                part.mux(packet)
    return path


def playback(path):
    """When each frame shows, when the last one ends, and the pixels' aspect, by FFmpeg."""
    with av.open(f"file:{path}") as file:
        stream = file.streams.video[0]
        times = [frame.time for frame in file.decode(stream)]
        return times, file.duration / 1e6, stream.sample_aspect_ratio or 1


def spoil(path, index):
    """Overwrites the start of a frame's data."""
    with av.open(f"file:{path}") as container:
        packets = sorted((p.pts, p.pos) for p in container.demux() if p.size)
    with open(path, "r+b") as file:
        file.seek(packets[index][1])
        file.write(b"\xff" * 12)


def cut_off(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    return path
