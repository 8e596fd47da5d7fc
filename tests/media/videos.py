import av
import numpy as np


def write_video(path, frames, codec="libx264rgb", turn=None, options=None, **container_options):
    """Lossless, unless given another codec. `turn` is degrees anticlockwise, and two mirrorings."""
    with av.open(f"file:{path}", "w", options=container_options) as container:
        stream = container.add_stream(codec, 10, {"crf": "0"} if options is None else options)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = "rgb24" if codec in ("libx264rgb", "png") else "yuv420p"
        if turn:
            stream.set_display_rotation(*turn)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.array(frame), "rgb24")))
        container.mux(stream.encode())
    return path


def spoil(path, index):
    """Overwrites the start of a frame's data."""
    with av.open(f"file:{path}") as container:
        packets = sorted((p.pts, p.pos) for p in container.demux() if p.size)
    with open(path, "r+b") as file:
        file.seek(packets[index][1])
        file.write(b"\xff" * 12)
