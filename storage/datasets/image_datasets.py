"""Readers of images with keypoints or part masks: LSP, LSPET, MPII and Pascal-Person-Part."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tubeflow.storage.datasets.splits import Skeleton, read_lines, read_matlab_variable

#: The class of each value in a Pascal-Person-Part mask.
PASCAL_PARTS = ("background", "lower arm", "torso", "lower leg", "head", "upper leg", "upper arm")

_LSP_JOINTS = (
    *(f"right {joint}" for joint in ("ankle", "knee", "hip")),
    *(f"left {joint}" for joint in ("hip", "knee", "ankle")),
    *(f"right {joint}" for joint in ("wrist", "elbow", "shoulder")),
    *(f"left {joint}" for joint in ("shoulder", "elbow", "wrist")),
)
_MPII_JOINTS = dict(zip((*range(6), *range(10, 16)), _LSP_JOINTS, strict=True))
_MPII_NECK, _MPII_HEAD_TOP = 8, 9
_MPII_FILE = "mpii_human_pose_v1_u12_1.mat"


@dataclass(frozen=True)
class AnnotatedImage:
    """An image. `ground_truth` is one skeleton per person, or the path of a .npy part mask."""

    image_path: Path
    ground_truth: list[Skeleton] | Path


def read_pascal(root: Path, subset: str) -> list[AnnotatedImage]:
    """List the images of the `subset` "train" or "val" in `root/pascal-person-part`."""
    directory = root / "pascal-person-part"
    return [
        AnnotatedImage(directory / f"JPEGImages/{name}.jpg", directory / f"gt_masks/{name}.npy")
        for line in read_lines(directory / f"{subset}_id.txt")
        for name in line.split()
    ]


def read_lsp(root: Path) -> list[AnnotatedImage]:
    """List all images of `root/lsp`, and those of `root/lspet` with every joint annotated."""
    original = read_matlab_variable(root / "lsp/joints.mat", "joints").transpose(2, 1, 0)
    extended = read_matlab_variable(root / "lspet/joints.mat", "joints").transpose(2, 0, 1)
    return [
        AnnotatedImage(root / f"lsp/images/im{number:04}.jpg", [_parse_lsp_skeleton(joints)])
        for number, joints in enumerate(original, 1)
    ] + [
        AnnotatedImage(root / f"lspet/images/im{number:05}.jpg", [_parse_lsp_skeleton(joints)])
        for number, joints in enumerate(extended, 1)
        if joints[:, 2].all()
    ]


def read_mpii(root: Path) -> list[AnnotatedImage]:
    """List the images of `root/images` that have keypoints, which excludes MPII's test set."""
    path = next(root.glob(f"*/{_MPII_FILE}"), root / _MPII_FILE)
    release = read_matlab_variable(path, "RELEASE", simplify_cells=True)
    images = []
    for entry in _list_structs(release["annolist"]):
        skeletons = [
            _parse_mpii_skeleton(_list_structs(keypoints[0]["point"]))
            for person in _list_structs(entry["annorect"])
            if (keypoints := _list_structs(person.get("annopoints")))
        ]
        if skeletons:
            images.append(AnnotatedImage(root / "images" / entry["image"]["name"], skeletons))
    return images


def _list_structs(value: object) -> list[dict]:
    """Normalize a MATLAB struct array, which SciPy loads as a list only if its length exceeds 1."""
    return value if isinstance(value, list) else [value] if isinstance(value, dict) else []


def _parse_mpii_skeleton(points: list[dict]) -> Skeleton:
    positions = {int(point["id"]): complex(point["x"] - 1, point["y"] - 1) for point in points}
    skeleton = {name: positions[key] for key, name in _MPII_JOINTS.items() if key in positions}
    if _MPII_NECK in positions and _MPII_HEAD_TOP in positions:
        skeleton["face"] = (positions[_MPII_NECK] + positions[_MPII_HEAD_TOP]) / 2
    return skeleton


def _parse_lsp_skeleton(joints: np.ndarray) -> Skeleton:
    *limb_joints, neck, head_top = (complex(x - 1, y - 1) for x, y, _ in joints)
    return dict(zip(_LSP_JOINTS, limb_joints, strict=True), face=(neck + head_top) / 2)
