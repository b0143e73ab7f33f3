"""Readers of per-frame keypoint annotations: J-HMDB's and NTU RGB+D's."""

import numpy as np

from tubeflow.errors import DatasetError
from tubeflow.storage.datasets.splits import Skeleton, read_lines, read_matlab_variable
from tubeflow.storage.filesystem import Location

_JHMDB_JOINTS = (
    "neck", "belly", "face",
    *(
        f"{side} {joint}"
        for joint in ("shoulder", "hip", "elbow", "knee", "wrist", "ankle")
        for side in ("right", "left")
    ),
)  # fmt: skip
# Kinect records a mirrored image, so left and right are swapped relative to its joint names.
_NTU_JOINT_INDICES = {
    "face": 3,
    "right shoulder": 4, "right elbow": 5, "right wrist": 6,
    "left shoulder": 8, "left elbow": 9, "left wrist": 10,
    "right hip": 12, "right knee": 13, "right ankle": 14,
    "left hip": 16, "left knee": 17, "left ankle": 18,
}  # fmt: skip
_NTU_RGB_XY_COLUMNS = slice(5, 7)


def scale_skeleton(skeleton: Skeleton, scale_x: float, scale_y: float) -> Skeleton:
    """Multiply every joint's x coordinate by `scale_x` and its y coordinate by `scale_y`."""
    return {
        name: complex(point.real * scale_x, point.imag * scale_y)
        for name, point in skeleton.items()
    }


def read_jhmdb_skeletons(path: Location) -> list[list[Skeleton]]:
    """Read a joint_positions.mat, which has one skeleton per frame."""
    positions = read_matlab_variable(path, "pos_img")
    if positions.shape[:2] != (2, len(_JHMDB_JOINTS)):
        raise DatasetError(
            f"{path}: pos_img has shape {positions.shape}, "
            f"not (2, {len(_JHMDB_JOINTS)}, frame_count). Download it again."
        )
    x, y = np.atleast_3d(positions).astype(float) - 1
    return [[dict(zip(_JHMDB_JOINTS, points, strict=True))] for points in (x + 1j * y).T]


def read_ntu_skeletons(path: Location) -> list[list[Skeleton]]:
    """Read each frame's skeletons from a .skeleton file, in the pixels of the RGB video."""
    lines = read_lines(path)[::-1]

    def parse_skeleton() -> Skeleton:
        lines.pop()  # The body's ID and hand states.
        rows = [lines.pop().split()[_NTU_RGB_XY_COLUMNS] for _ in range(int(lines.pop()))]
        points = {
            name: complex(*map(float, rows[index])) for name, index in _NTU_JOINT_INDICES.items()
        }
        return {name: point for name, point in points.items() if point and np.isfinite(point)}

    try:
        frame_count = int(lines.pop())
        return [[parse_skeleton() for _ in range(int(lines.pop()))] for _ in range(frame_count)]
    except (IndexError, ValueError) as error:
        raise DatasetError(
            f"{path} is truncated, or is not an NTU RGB+D skeleton file. Download it again."
        ) from error
