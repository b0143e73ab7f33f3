"""Image embeddings of tracked people, computed only where their crop has changed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tubeflow.networks.loading.components import PipelineComponents
from tubeflow.tasks.inference.pose_descriptor import CROP_SIDE, crop_person
from tubeflow.tasks.tracking.person_detection import PersonDetection
from tubeflow.tasks.tracking.track_types import TrackedInterval

# Objects and surroundings indicate the action, so a clip's crop is a square of _CONTEXT_SCALE times
# the box's longer side, and at least _MIN_CONTEXT_FRACTION of the image's shorter side.
_CONTEXT_SCALE = 1.3
_MIN_CONTEXT_FRACTION = 0.5
# A crop is static if no pixel of its thumbnail has changed by more than this many grey levels.
_THUMBNAIL_SIZE = (12, 12)
_MAX_STATIC_CHANGE = 14
# The time for which a track keeps its embedding, and the same in a crowd of more than so many.
_MIN_AGE_S, _MIN_CROWD_AGE_S = 0.42, 1.2
_CROWD_SIZE = 6


class _EncodedCrop(NamedTuple):
    person: PersonDetection
    time_s: float
    thumbnail: NDArray[np.int16]


def add_appearance(
    intervals: Iterable[TrackedInterval], components: PipelineComponents, reuse: bool = True
) -> Iterator[TrackedInterval]:
    """Set each detection's `appearance`, if the model has an image encoder.

    With `reuse`, a track keeps its embedding for a moment, and while its crop is static.
    """
    if components.image_encoder is None:
        yield from intervals
        return
    crop = _crop_context_region if components.clip_type == "person" else _crop_person_alone
    latest: dict[int, _EncodedCrop] = {}
    for tracked in intervals:
        frames, segments = tracked.interval.frames, tracked.segments
        latest = {x.actor_id: latest[x.actor_id] for x in segments if x.actor_id in latest}
        min_age_s = _MIN_CROWD_AGE_S if len(segments) > _CROWD_SIZE else _MIN_AGE_S
        min_age_s *= components.interpolates_key_frames
        crops, donors = {}, {}
        for segment in segments:
            for person, frame in (segment.start, frames[0]), (segment.end, frames[-1]):
                if person is None or hasattr(person, "appearance"):
                    continue
                previous = latest.get(segment.actor_id) if reuse else None
                if not previous or not (
                    person.origin or frame.start_s - previous.time_s < min_age_s
                ):
                    image = crop(person.origin or person)
                    thumbnail = _build_thumbnail(image)
                    if (
                        not previous
                        or abs(thumbnail - previous.thumbnail).max() > _MAX_STATIC_CHANGE
                    ):
                        crops[person] = image
                        latest[segment.actor_id] = _EncodedCrop(person, frame.start_s, thumbnail)
                donors[person] = latest[segment.actor_id].person
        embeddings = components.image_encoder.encode_images(list(crops.values()))
        for person, embedding in zip(crops, embeddings, strict=True):
            person.appearance = embedding
        for person, donor in donors.items():
            person.appearance = donor.appearance
        yield tracked


def _crop_person_alone(person: PersonDetection) -> NDArray[np.uint8]:
    return crop_person(person.image, person.box * person.image_scale, CROP_SIDE)


def _crop_context_region(person: PersonDetection) -> NDArray[np.uint8]:
    image, box = person.image, person.box * person.image_scale
    image_size = np.array(image.shape[1::-1])
    side = max(_CONTEXT_SCALE * (box[2:] - box[:2]).max(), _MIN_CONTEXT_FRACTION * image_size.min())
    size = np.minimum(round(side), image_size)
    left, top = ((box[:2] + box[2:] - size) / 2).clip(0, image_size - size).astype(int)
    return image[top : top + size[1], left : left + size[0]]


def _build_thumbnail(image: NDArray[np.uint8]) -> NDArray[np.int16]:
    thumbnail = Image.fromarray(image).resize(_THUMBNAIL_SIZE, Image.Resampling.BOX)
    return np.asarray(thumbnail, np.int16)
