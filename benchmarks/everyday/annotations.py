"""What each data set says of its people, and what is derived from their tracks' motion."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
from defusedxml import ElementTree
from video_features import Clip

from ojla import box_iou
from tubeflow.networks.classification.multi_label_head import POSTURE_LABELS, average_over_time
from tubeflow.storage.video import probe_video
from tubeflow.tasks.inference.action_scoring import slice_by_actor
from tubeflow.tasks.inference.track_rows import DETECTOR_SCORE_COUNT

POSTURES = frozenset([*POSTURE_LABELS, "other"])
ACTIVITIES = frozenset(["wave", "clap", "drink", "phone", "read", "use_computer", "hug", "fight"])
#: What a passer-by is taken not to do, though no data set says so.
UNUSUAL = frozenset(["wave", "clap", "use_computer", "hug", "fight", "drink", "read"])


def parse_labels(text: str) -> frozenset[str]:
    return frozenset(text.split())


STATIC, CALM = parse_labels("stand sit lie bend"), parse_labels("stand sit walk bend")
UPRIGHT = parse_labels("stand walk")


class Annotation(NamedTuple):
    """One person during a range of time. An `actor_id` of -1 is a person who has no track."""

    actor_id: int
    start_s: float = -np.inf
    stop_s: float = np.inf
    #: The person has one of these postures throughout, or at some moment if it is a brief one.
    postures: frozenset[str] = POSTURES
    present: frozenset[str] = frozenset()
    absent: frozenset[str] = frozenset()
    #: "train" marks model-labelled annotations. Results are reported only against the others.
    use: str = "both"
    weight: float = 1.0


class Track:
    """The measures of one track's windows from which labels are derived, in body lengths."""

    def __init__(self, video: dict, actor_id: int, windows: slice) -> None:
        embeddings, tracks = video["embeddings"], video["tracks"]
        self.actor_id = actor_id
        self.times_s = (embeddings.start_s[windows] + embeddings.stop_s[windows]) / 2
        rows = embeddings.vectors[windows, DETECTOR_SCORE_COUNT:].astype(np.float32)
        smooth = average_over_time(rows[:, :39], self.times_s, -0.5, 0.5)
        self.speed, self.descent = abs(smooth[:, 0]), rows[:, 4] + rows[:, 8]
        self.energy, self.leg_energy = smooth[:, 11:14].mean(1), smooth[:, 13]
        self.deformation = smooth[:, 17:20].mean(1)
        self.overlap, self.distance, self.log_aspect = smooth[:, 36], smooth[:, 37], smooth[:, 38]
        self.frames = tracks.frames[tracks.actor_ids == actor_id]
        self.boxes = tracks.boxes[tracks.actor_ids == actor_id]
        self.prominence = np.sqrt((self.boxes[:, 2:] - self.boxes[:, :2]).prod(1)).sum()

    def annotate_windows(self, is_selected: np.ndarray, **fields: object) -> Iterator[Annotation]:
        for time_s in self.times_s[is_selected]:
            yield Annotation(self.actor_id, time_s - 1e-3, time_s + 1e-3, use="train", **fields)

    def derive_gait(
        self, postures: frozenset[str], max_resting_speed: float = 0.08
    ) -> Iterator[Annotation]:
        """Narrow `postures` down where the track clearly travels or clearly rests."""
        is_travelling = (self.speed > 0.3) & (self.log_aspect < -0.5) & (abs(self.descent) < 0.4)
        moving = postures & parse_labels("walk run ride_bike")
        yield from self.annotate_windows(is_travelling, postures=moving or postures)
        is_resting = (self.speed < max_resting_speed) & (self.leg_energy < 1.3 * max_resting_speed)
        yield from self.annotate_windows(is_resting, postures=postures & STATIC or postures)


def list_tracks(video: dict) -> list[Track]:
    """Return the tracks, the most prominent first."""
    tracks = [Track(video, *entry) for entry in slice_by_actor(video["embeddings"].actor_ids)]
    return sorted(tracks, key=lambda track: -track.prominence)


def get_main_actor(tracks: list[Track]) -> int:
    return tracks[0].actor_id if tracks else -1


@cache
def read_urfall_states(root: Path) -> dict[str, list[tuple[int, int]]]:
    states = defaultdict(list)
    for path in (root / "urfall").glob("*.csv"):
        for name, frame, state, *_ in csv.reader(path.read_text().splitlines()):
            states[name].append((int(frame) - 1, int(state)))
    return states


def list_urfall_intervals(root: Path, clip: Clip) -> Iterator[tuple[int, float, float]]:
    """Yield -1 (upright), 0 (going down) or 1 (lying), with its range in seconds."""
    for state, rows in groupby(read_urfall_states(root)[clip.group], lambda row: row[1]):
        frames = [frame for frame, _ in rows]
        yield state, frames[0] / 30, (frames[-1] + 1) / 30


def annotate_urfall(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    tracks = [track for track in list_tracks(video) if track.energy.max() > 0.1]
    going_down = {"fall"} if clip.name.startswith("fall") else STATIC | {"other"}
    for state, start_s, stop_s in list_urfall_intervals(root, clip):
        postures = frozenset({-1: CALM, 0: going_down, 1: {"lie"}}[state])
        overlapping = [x for x in tracks if ((start_s < x.times_s) & (x.times_s < stop_s)).any()]
        yield Annotation(
            get_main_actor(overlapping), start_s, stop_s, postures, absent=UNUSUAL, weight=2
        )
    for track in tracks:
        yield from track.derive_gait(POSTURES)


def annotate_kth(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    posture = "walk" if "walking" in clip.name else "run"
    yield Annotation(
        get_main_actor(list_tracks(video)), postures=frozenset([posture]), absent=ACTIVITIES
    )


def annotate_ucf_sports(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    rows = [path.read_text().split()[:4] for path in sorted((clip.paths.parent / "gt").iterdir())]
    boxes = np.array(rows, float)[: video["info"].frame_count]
    actor_id = match_track(
        video, np.arange(len(boxes)), boxes + np.pad(boxes[:, :2], ((0, 0), (2, 0)))
    )
    posture = "walk" if clip.name.startswith("Walk") else "run"
    # These files play in slow motion, so they would teach wrong speeds.
    yield Annotation(actor_id, postures=frozenset([posture]), absent=UNUSUAL, use="test")


def annotate_hmdb51(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    action, tracks = clip.name.partition("/")[0], list_tracks(video)
    if action in ("fall_floor", "jump", "sit", "stand", "run", "walk"):
        tracks.sort(key=lambda track: -track.prominence * (0.05 + track.energy.mean()))
    actor_id, present = get_main_actor(tracks), ACTIVITIES & {action}
    absent = (
        ACTIVITIES - present - ({"fight"} if action in ("punch", "push", "fall_floor") else set())
    )
    if action in ("fall_floor", "jump"):
        yield Annotation(actor_id, postures=frozenset([action[:4]]), absent=absent, use="test")
        yield Annotation(actor_id, absent=absent, use="train")
        if tracks:
            yield from (derive_fall if action == "fall_floor" else derive_jump)(tracks[0])
    elif action in ("sit", "stand"):
        # These are the transitions, so only their two ends show a posture.
        duration_s = probe_video(clip.paths).frame_count / video["info"].fps
        is_whole = duration_s <= clip.max_duration_s + 0.1
        sitting, standing = frozenset(["sit"]), frozenset(["stand"])
        first, last = (standing, sitting) if action == "sit" else (sitting, standing)
        yield Annotation(actor_id, postures=CALM, absent=absent)
        for postures, start_s, stop_s in (first, 0, 0.4), (last, duration_s - 0.45, duration_s):
            if start_s == 0 or is_whole:
                yield Annotation(actor_id, start_s, stop_s, postures, use="test")
                # Whoever stands at either end may be walking up or away.
                if (
                    postures == standing
                    and tracks
                    and np.interp(start_s, tracks[0].times_s, tracks[0].speed) > 0.2
                ):
                    postures = UPRIGHT
                yield Annotation(actor_id, start_s, stop_s, postures, use="train", weight=2)
        if tracks:
            yield from tracks[0].annotate_windows(tracks[0].speed < 0.2, postures=STATIC)
    elif action in ("walk", "run"):
        yield Annotation(actor_id, postures=frozenset([action]), absent=absent, use="test")
        if tracks:  # A clip may start or end with its person at rest.
            is_moving = (tracks[0].speed > 0.1) | (tracks[0].energy > 0.1)
            yield from tracks[0].annotate_windows(
                is_moving, postures=frozenset([action]), absent=absent
            )
    else:
        postures = {
            "ride_bike": {"ride_bike"},
            "climb": {"other", "bend"},
            "ride_horse": {"other", "sit"}, "push": POSTURES - {"fall", "lie", "sit", "ride_bike"},
            "throw": CALM | {"jump", "run"}, "punch": UPRIGHT | {"bend"}, "drink": STATIC,
            "smoke": STATIC | UPRIGHT, "shoot_gun": STATIC | UPRIGHT,
        }.get(action, CALM)  # fmt: skip
        yield Annotation(actor_id, postures=frozenset(postures), present=present, absent=absent)
        if tracks and len(postures) > 1:
            is_stationary = action in ("wave", "clap", "drink", "smoke", "pour", "shoot_gun")
            yield from tracks[0].derive_gait(frozenset(postures), 0.2 if is_stationary else 0.08)


def derive_fall(track: Track) -> Iterator[Annotation]:
    if track.descent.max() > 0.3:
        delays_s = track.times_s - track.times_s[track.descent.argmax()]
        yield from track.annotate_windows(
            abs(delays_s) < 0.4, postures=frozenset(["fall"]), weight=2
        )
        down = parse_labels("lie sit bend")
        yield from track.annotate_windows((delays_s > 0.9) & (track.energy < 0.3), postures=down)


def derive_jump(track: Track) -> Iterator[Annotation]:
    is_airborne = abs(track.descent) >= max(0.4 * abs(track.descent).max(), 0.2)
    yield from track.annotate_windows(is_airborne, postures=frozenset(["jump"]), weight=1.5)


def match_track(video: dict, frames: np.ndarray, boxes: np.ndarray, min_iou: float = 0.3) -> int:
    """Return the actor whose boxes overlap these the most, by `min_iou` on average, or -1."""
    tracks, totals = video["tracks"], defaultdict(float)
    for frame, box in zip(frames, boxes, strict=True):
        rows = np.flatnonzero(tracks.frames == frame)
        for actor_id, iou in zip(
            tracks.actor_ids[rows], box_iou(box, tracks.boxes[rows])[0], strict=True
        ):
            totals[actor_id] += iou / len(frames)
    return int(max(totals, key=totals.get)) if max(totals.values(), default=0) >= min_iou else -1


def read_mot_rows(root: Path, name: str) -> np.ndarray:
    """Return rows of frame, id, x1, y1, x2, y2, class, visibility. Frames count from 0."""
    rows = np.loadtxt(root / "mot" / name / "gt" / "gt.txt", delimiter=",")
    corners = np.hstack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]) - 1
    extra = rows[:, 7:9] if name.startswith("MOT17") else np.ones((len(rows), 2))
    return np.column_stack([rows[:, 0] - 1, rows[:, 1], corners, extra])


def annotate_mot(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    """Annotate each person second by second. Speed is taken only from a fixed camera."""
    rows, fps = read_mot_rows(root, clip.name), clip.fps
    rows = rows[np.isin(rows[:, 6], (1, 7)) & (rows[:, 0] < video["info"].frame_count)]
    pieces = rows[:, 1] * 1000 + rows[:, 0] // fps
    for piece in np.unique(pieces):
        person = rows[pieces == piece]
        frames, boxes = person[:, 0], person[:, 2:6]
        if (
            len(person) < fps / 2
            or (actor_id := match_track(video, frames[::3], boxes[::3], 0.5)) < 0
        ):
            continue
        times_s = frames[0] / fps, (frames[-1] + 1) / fps
        postures = STATIC if person[0, 6] == 7 else UPRIGHT
        yield Annotation(actor_id, *times_s, postures, absent=UNUSUAL, weight=0.5)
        shift = (boxes[-1] - boxes[0])[[0, 2, 3]] / (boxes[0, 3] - boxes[0, 1]) * fps / len(person)
        speed = np.hypot(shift[:2].mean(), 2 * shift[2])
        if postures == UPRIGHT and clip.name != "KITTI-13" and not 0.04 < speed < 0.15:
            gait = frozenset(["walk" if speed > 0.1 else "stand"])
            yield Annotation(actor_id, *times_s, gait, use="train", weight=0.5)


def annotate_caviar(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    first_frame, rows = int(clip.paths[0].stem), defaultdict(list)
    path = min(clip.paths[0].parents[1].glob("*.xml"))
    for frame in ElementTree.parse(path).findall("frame"):
        if 0 <= (index := int(frame.get("number")) - first_frame) < video["info"].frame_count:
            for person in frame.findall("objectlist/object"):
                x, y, width, height = (
                    float(person.find("box").get(k)) for k in ("xc", "yc", "w", "h")
                )
                key = (
                    person.get("id"),
                    person.findtext("hypothesislist/hypothesis/movement"),
                    index // 50,
                )
                rows[key].append(
                    [index, x - width / 2, y - height / 2, x + width / 2, y + height / 2]
                )
    postures = {"walking": {"walk"}, "running": {"run"}, "inactive": STATIC}
    for (_, movement, _), values in rows.items():
        if movement in postures and len(values) >= 20:
            frames, boxes = np.array(values)[:, 0], np.array(values)[:, 1:]
            times_s = frames[0] / 25, (frames[-1] + 1) / 25
            yield Annotation(
                match_track(video, frames, boxes), *times_s, frozenset(postures[movement])
            )


def annotate_interaction(video: dict, present: set[str], absent: set[str]) -> Iterator[Annotation]:
    """Annotate a clip of several people, of whom only those who are close and move can fight."""
    tracks = list_tracks(video)
    if present:
        tracks.sort(key=lambda track: -(track.deformation * (track.distance < 1.2)).sum())
        yield Annotation(get_main_actor(tracks), present=frozenset(present), use="test")
    for rank, track in enumerate(tracks):
        is_violent = "fight" not in absent
        postures = POSTURES - {"ride_bike"} if is_violent else POSTURES - {"fall", "lie"}
        use = "both" if rank < 2 else "train"
        yield Annotation(
            track.actor_id, postures=postures, absent=frozenset(absent), use=use, weight=0.6
        )
        if not is_violent:
            yield from track.derive_gait(postures)
        if "fight" in present and rank < 2:
            is_fighting = (track.distance < 1.2) & (track.deformation > 0.12)
            yield from track.annotate_windows(is_fighting, present=frozenset(["fight"]))
        if "hug" in present and rank < 2:
            yield from track.annotate_windows(track.overlap > 0.3, present=frozenset(["hug"]))


def annotate_fights(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    present = set() if clip.name.startswith("no") else {"fight"}
    yield from annotate_interaction(
        video, present, UNUSUAL - present - {"use_computer", "drink", "read"}
    )


def annotate_airtlab(root: Path, clip: Clip, video: dict) -> Iterator[Annotation]:
    kind, number = clip.name.split("/")
    listing = (root / "airtlab" / f"{kind.replace('-', '')}-action-classes.csv").read_text()
    actions = set(re.search(rf"(?m)^{number}\.mp4;(.*)", listing)[1].strip().split(","))
    present = {"fight"} if actions & {"fight", "punch", "kick", "slap"} else actions & {"hug"}
    uncertain = {"fight"} if kind == "violent" else {"wave", "clap"}
    uncertain |= {"hug"} if "greet" in actions else set()
    yield from annotate_interaction(video, present, ACTIVITIES - present - uncertain)


ANNOTATORS = {
    "urfall": annotate_urfall, "mot": annotate_mot, "kth": annotate_kth, "hmdb51": annotate_hmdb51,
    "ucf-sports": annotate_ucf_sports, "caviar": annotate_caviar, "fights": annotate_fights,
    "airtlab": annotate_airtlab,
}  # fmt: skip

_IMAGE_POSTURES = {
    "walking": "walk", "running": "run", "jumping": "jump", "ridingbike": "ride_bike",
    "riding_a_bike": "ride_bike", "cycling": "ride_bike", "sitting": "sit", "sleeping": "lie sit",
    "walking_the_dog": "walk stand", "watching_TV": "sit lie", "rowing_a_boat": "sit other",
    "riding_a_horse": "sit other", "climbing": "other", "pushing_a_cart": "walk stand bend",
    "shooting_an_arrow": "stand", "washing_dishes": "stand", "cooking": "stand",
    "writing_on_a_board": "stand", "gardening": "bend stand sit", "using_laptop": "sit lie",
}  # fmt: skip
_IMAGE_ACTIVITIES = {
    "phoning": "phone", "texting_message": "phone", "calling": "phone", "texting": "phone",
    "reading": "read", "usingcomputer": "use_computer", "using_a_computer": "use_computer",
    "using_laptop": "use_computer", "applauding": "clap", "clapping": "clap",
    "waving_hands": "wave", "drinking": "drink", "hugging": "hug", "fighting": "fight",
}  # fmt: skip


def annotate_image(tags: frozenset[str]) -> Iterator[Annotation]:
    """Annotate a person of `image_features.py`."""
    if "object" in tags:
        yield Annotation(0, absent=frozenset(["person"]), use="train")
        return
    if actions := {tag for tag in tags if not tag.startswith("posture:")}:
        postures = [parse_labels(_IMAGE_POSTURES[tag]) for tag in actions & _IMAGE_POSTURES.keys()]
        present = frozenset(_IMAGE_ACTIVITIES[tag] for tag in actions & _IMAGE_ACTIVITIES.keys())
        absent = ACTIVITIES - present - ({"read"} if "writing_on_a_book" in actions else set())
        default = POSTURES - {"fall"} if not present else POSTURES - {"fall", "run", "jump"}
        yield Annotation(
            0, postures=min(postures, key=len, default=default), present=present, absent=absent
        )
    for tag in tags - actions:
        yield Annotation(0, postures=frozenset([tag.removeprefix("posture:")]), use="train")
