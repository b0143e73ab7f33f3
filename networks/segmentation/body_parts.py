"""The fifteen body parts: names, colours, and polygons derived from keypoints."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

_COLOURS = {
    "background": (0, 0, 0),
    "torso": (60, 180, 75),
    "neck": (255, 250, 200),
    "face": (255, 225, 25),
    "right upper arm": (230, 25, 75),
    "left upper arm": (0, 130, 200),
    "right forearm": (245, 130, 48),
    "left forearm": (70, 240, 240),
    "right hand": (255, 215, 180),
    "left hand": (170, 255, 195),
    "right thigh": (170, 60, 40),
    "left thigh": (70, 70, 220),
    "right shin": (240, 50, 230),
    "left shin": (0, 128, 128),
    "right foot": (250, 190, 212),
    "left foot": (220, 190, 255),
}
#: The values of a part map are indices into this tuple.
PART_NAMES = tuple(_COLOURS)
PART_COLOURS = np.array(list(_COLOURS.values()), np.uint8)
#: The index of each part after a horizontal flip.
MIRRORED_PARTS = np.array([0, 1, 2, 3, *(part ^ 1 for part in range(4, 16))], np.uint8)

_LIMB_POSITIONS = (
    {"torso": 1.0, "neck": 1.5, "face": 2.0},
    {"upper arm": 1.0, "forearm": 2.0, "hand": 2.5},
    {"thigh": 1.0, "shin": 1.6, "foot": 2.2},
)


def _encode_part(part: str) -> list[float]:
    """Return the part's position along the trunk, an arm and a leg, and its side.

    The segmenter's frequent errors, an adjacent part or the opposite side, change the code little.
    """
    side, _, name = part.partition(" ")
    positions = [limb.get(name or part, 0.0) for limb in _LIMB_POSITIONS]
    return [*positions, {"left": -0.3, "right": 0.3}.get(side, 0.0)]


PART_CODES = np.array(list(map(_encode_part, PART_NAMES)), np.float32)

# Part, its two joints, and its half-axes as fractions of the distance between them.
_LIMBS = (
    ("thigh", "hip", "knee", 0.6, 0.19),
    ("shin", "knee", "ankle", 0.6, 0.14),
    ("upper arm", "shoulder", "elbow", 0.6, 0.132),
    ("forearm", "elbow", "wrist", 0.7, 0.15),
)
# Part, its joint, and its radius as a fraction of the torso's size.
_EXTREMITIES = (("foot", "ankle", 0.165), ("hand", "wrist", 0.12))
_TORSO = ("right shoulder", "left shoulder", "left hip", "right hip")
_CIRCLE = np.exp(2j * np.pi * np.arange(24) / 24)


def draw_parts(
    people: Iterable[Mapping[str, complex]], width: int, height: int
) -> NDArray[np.uint8]:
    """Rasterise skeletons into a part map (height, width), as in the chained paper's section 3.2.

    Args:
        people: Per person, the pixel position `x + yj` of "face" and of the "left" and "right"
            shoulder, elbow, wrist, hip, knee and ankle. A part with a missing joint is omitted,
            and so is a person without both shoulders.
        width: The width of the map in pixels.
        height: The height of the map in pixels.
    """
    image = Image.new("L", (width, height))
    for joints in people:
        for part, outline in _build_polygons(joints):
            corners = [(point.real, point.imag) for point in outline]
            ImageDraw.Draw(image).polygon(corners, fill=PART_NAMES.index(part))
    return np.asarray(image)


def _build_polygons(joints: Mapping[str, complex]) -> Iterator[tuple[str, NDArray[np.complex128]]]:
    def build_ellipse(start: complex, end: complex, major: float, minor: float) -> NDArray:
        outline = major * _CIRCLE.real + 1j * minor * _CIRCLE.imag
        return (start + end) / 2 + (end - start) * outline

    if not joints.keys() >= set(_TORSO[:2]):
        return
    torso = np.array([joints[name] for name in _TORSO if name in joints])
    size = 1.5 * abs(torso[0] - torso[1])
    if len(torso) == len(_TORSO):
        top, left, bottom, right = np.abs(torso - np.roll(torso, -1))
        size = max(top + bottom, left + right) / 2
        yield "torso", torso
        # In a side view the polygon degenerates to a line.
        yield "torso", build_ellipse(torso[:2].mean(), torso[2:].mean(), 0.55, 0.2)
    if "face" in joints:
        yield "neck", build_ellipse(torso[:2].mean(), joints["face"], 0.4, 0.2)
        yield "face", joints["face"] + 0.195 * size * _CIRCLE
    for side in ("right", "left"):
        for part, start_joint, end_joint, major, minor in _LIMBS:
            if joints.keys() >= {start := f"{side} {start_joint}", end := f"{side} {end_joint}"}:
                yield f"{side} {part}", build_ellipse(joints[start], joints[end], major, minor)
        for part, joint, radius in _EXTREMITIES:
            if (end := f"{side} {joint}") in joints:
                yield f"{side} {part}", joints[end] + radius * size * _CIRCLE
