"""The reader of ground-truth optical flow."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tubeflow.errors import DatasetError


def read_ground_truth_flow(directory: Path, video_name: str) -> NDArray[np.float32]:
    """Read `VIDEO.npy` or J-HMDB's `VIDEO/puppet_flow.mat` under `directory`.

    The .mat file must have exactly one 4-D array, of shape (height, width, 2, frame_count).

    Returns:
        Flow of shape (frame_count, height, width, 2), as x and y in pixels. NaN becomes 0.

    Raises:
        DatasetError: Neither file exists, or the file is unreadable or has another shape.
    """
    from scipy.io import loadmat  # Slow to import.

    directory = directory.expanduser()
    numpy_path = directory / f"{video_name}.npy"
    matlab_path = directory / video_name / "puppet_flow.mat"
    path = numpy_path if numpy_path.exists() else matlab_path
    if not path.exists():
        raise DatasetError(
            f"{video_name} has no ground-truth flow: neither {numpy_path} nor {matlab_path} "
            "exists. Check network.true_flow."
        )
    try:
        if path == numpy_path:
            arrays = [np.load(path)]
        else:
            variables = loadmat(path).values()
            arrays = [value.transpose(3, 0, 1, 2) for value in variables if np.ndim(value) == 4]
    except Exception as error:  # NumPy and SciPy raise many exception types for a corrupt file.
        raise DatasetError(f"{path} cannot be read: {error}") from error
    shapes = [array.shape for array in arrays]
    if [shape[3:] for shape in shapes] != [(2,)]:
        raise DatasetError(
            f"{path} must contain one array of shape (frame_count, height, width, 2), not {shapes}."
        )
    return np.nan_to_num(arrays[0]).astype(np.float32)
