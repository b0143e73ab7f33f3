"""H.264 encoding to MP4 files that browsers can play."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.video.reformatter import VideoReformatter
from PIL import Image

from tubeflow.storage.atomic_write import write_file_atomically
from tubeflow.storage.video.frame_types import Size

TIME_BASE = Fraction(1, 90_000)
BT709, LIMITED_RANGE = 1, 1
ENCODER_THREADS = 4


@contextmanager
def open_mp4_writer(
    path: Path, size: Size, fps: float
) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield `write_frame(image, time_s)`. The file is created atomically when the block ends.

    Args:
        path: The output file.
        size: The size of every image. Both sides must be even.
        fps: The nominal frame rate; `time_s` sets each frame's timestamp.
    """
    with (
        write_file_atomically(path) as temporary_path,
        av.open(
            str(temporary_path), "w", format="mp4", options={"movflags": "faststart"}
        ) as container,
    ):
        frame_rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", frame_rate, {"preset": "veryfast", "crf": "21"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.cctx
        codec.width, codec.height = size
        codec.pix_fmt = "yuv420p"
        stream.time_base = codec.time_base = TIME_BASE
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = LIMITED_RANGE
        # Frame threading lets the caller draw the next image during encoding.
        codec.thread_type, codec.thread_count = "FRAME", ENCODER_THREADS
        converter = VideoReformatter()

        def write_frame(image: Image.Image, time_s: float) -> None:
            frame = converter.reformat(
                av.VideoFrame.from_image(image), format="yuv420p", dst_colorspace=BT709,
                dst_color_range=LIMITED_RANGE,
            )  # fmt: skip
            frame.pts, frame.time_base = round(time_s / TIME_BASE), TIME_BASE
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())
