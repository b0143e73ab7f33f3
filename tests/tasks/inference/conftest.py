import av
import pytest

from tubeflow.storage.video import Source


@pytest.fixture(scope="session")
def write_lossless_video():
    def write_video(path, images, fps=25):
        with av.open(path, "w") as container:
            stream = container.add_stream("ffv1", fps)
            stream.cctx.height, stream.cctx.width = images[0].shape[:2]
            for image in images:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
            container.mux(stream.encode())
        return Source("video", path)

    return write_video
