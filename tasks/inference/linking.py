"""Linking of detections into tubes, for the pipeline's detections and for imported ones."""

from bisect import bisect
from dataclasses import replace

import numpy as np

import ojla
from tubeflow.storage.store.schemas import Detections


def disable_association(options: ojla.Options) -> ojla.Options:
    """Return options under which every box joins the track, for the boxes of one person."""
    return replace(options, gate_px=None, gate_iou=0, steady_iou=0, miss_cost=1e6)


def link_detections(detections: Detections, fps: float, options: ojla.Options) -> list[ojla.Tube]:
    """Return the tubes of one video, in order of their start.

    Detections with `actor_ids` are associated already, so OJLA only labels each person's track.
    """
    if not len(detections):
        return []
    cuts = detections.cut_frames

    def link_rows(rows: np.ndarray | slice, options: ojla.Options) -> list[ojla.Tube]:
        no_action = None if detections.no_action is None else detections.no_action[rows]
        frames = detections.frames[rows]
        return ojla.link(
            frames, detections.boxes[rows], detections.scores[rows], no_action=no_action, fps=fps,
            cuts=cuts[bisect(cuts, frames.min()) : bisect(cuts, frames.max())], options=options,
        )  # fmt: skip

    if detections.actor_ids is None:
        return link_rows(slice(None), options)
    options = disable_association(options)
    order = np.argsort(detections.actor_ids, kind="stable")
    actor_ids, starts = np.unique(detections.actor_ids[order], return_index=True)
    tubes = [
        replace(tube, actor_id=actor_id)
        for actor_id, rows in zip(actor_ids.tolist(), np.split(order, starts[1:]), strict=True)
        for tube in link_rows(rows, options)
    ]
    return sorted(tubes, key=lambda tube: (tube.start_frame, tube.actor_id, tube.label))
