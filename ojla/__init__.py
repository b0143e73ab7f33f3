"""Online joint labelling and association (Behl et al., 2018), and action tube metrics."""

from ojla.fusion import Boxes, fuse_boxes, fuse_classes, union
from ojla.linker import Linker, LiveTube, link
from ojla.matching import PROTOCOLS, tube_iou
from ojla.metrics import Evaluation, causes, evaluate, frame_ap, video_ap
from ojla.options import PRESETS, Options
from ojla.tube import Tube, box_iou

__all__ = [
    "PRESETS",
    "PROTOCOLS",
    "Boxes",
    "Evaluation",
    "Linker",
    "LiveTube",
    "Options",
    "Tube",
    "box_iou",
    "causes",
    "evaluate",
    "frame_ap",
    "fuse_boxes",
    "fuse_classes",
    "link",
    "tube_iou",
    "union",
    "video_ap",
]
