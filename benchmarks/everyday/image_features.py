"""Compute the pose and appearance features of the people in the still-image data sets.

python benchmarks/everyday/image_features.py DATA CACHE [SOURCE...]

DATA holds people/voc2012, people/stanford40 and people/har15. A stopped run resumes.
"""

import argparse
import csv
import pickle
import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from defusedxml import ElementTree
from PIL import Image

from ojla import box_iou
from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.weight_files import (
    DETR_WEIGHTS,
    XCLIP_WEIGHTS,
    fetch_backbone_file,
)
from tubeflow.networks.backbones.xclip_image import CROP_SIZE, XClipImageEncoder
from tubeflow.networks.loading.model_card import SEGMENTER_FILE, read_card
from tubeflow.networks.loading.weights import load_weights
from tubeflow.networks.segmentation.pyramid_segmenter import PyramidSegmenter, compute_part_maps
from tubeflow.tasks.inference.pose_descriptor import compute_pose_descriptor, crop_person

#: Model-labelled postures of VOC's people: image, object_index, label.
POSTURES_FILE = Path(__file__).with_name("voc2012_postures.csv")
VOC_ACTIONS = ("phoning", "reading", "usingcomputer", "walking", "running", "jumping", "ridingbike")
STANFORD_ACTIONS = (
    "applauding", "waving_hands", "drinking", "phoning", "texting_message", "reading",
    "using_a_computer",
)  # fmt: skip


class Person(NamedTuple):
    """A labelled person. Without a `box`, the image's most prominent person is meant."""

    key: str
    path: Path
    tags: frozenset[str]
    box: np.ndarray | None = None


def list_voc2012(root: Path) -> Iterator[Person]:
    with POSTURES_FILE.open() as file:
        postures = {f"{r['image']}/{r['object_index']}": r["label"] for r in csv.DictReader(file)}
    for path in sorted((root / "JPEGImages").iterdir()):
        elements = ElementTree.parse(root / "Annotations" / f"{path.stem}.xml").findall("object")
        for index, element in enumerate(elements):
            key = f"{path.stem}/{index}"
            tags = {action.tag for action in element.findall("actions/*") if action.text == "1"}
            if key in postures:
                tags.add(f"posture:{postures[key]}")
            elif tags.isdisjoint(VOC_ACTIONS):
                continue
            yield Person(key, path, frozenset(tags), read_voc_box(element))


def list_voc2012_objects(root: Path) -> Iterator[Person]:
    """List furniture and animals away from any person, as examples of a detector's mistakes."""
    for path in sorted((root / "JPEGImages").iterdir())[::3]:
        elements = ElementTree.parse(root / "Annotations" / f"{path.stem}.xml").findall("object")
        boxes = np.array([read_voc_box(element) for element in elements])
        is_person = np.array([element.findtext("name") == "person" for element in elements])
        is_clear = (box_iou(boxes, boxes[is_person]) == 0).all(1)
        for index in np.flatnonzero(is_clear & ((boxes[:, 2:] - boxes[:, :2]).max(1) > 50))[:1]:
            yield Person(f"{path.stem}/{index}", path, frozenset(["object"]), boxes[index])


def read_voc_box(element: object) -> np.ndarray:
    box = [float(element.findtext(f"bndbox/{x}")) for x in ("xmin", "ymin", "xmax", "ymax")]
    return np.subtract(box, [1, 1, 0, 0])


def list_stanford40(root: Path) -> Iterator[Person]:
    for path in sorted((root / "JPEGImages").iterdir()):
        action, _, number = path.stem.rpartition("_")
        if int(number) <= (200 if action in STANFORD_ACTIONS else 25):
            yield Person(path.stem, path, frozenset([action]))


def list_har15(root: Path) -> Iterator[Person]:
    counts = defaultdict(int)
    with (root / "Training_set.csv").open() as file:
        for row in csv.DictReader(file):
            counts[row["label"]] += 1
            path = root / "train" / Path(row["filename"]).name
            if counts[row["label"]] <= 60 and path.exists():
                yield Person(path.stem, path, frozenset([row["label"]]))


SOURCES = {
    "voc2012": list_voc2012,
    "voc2012-objects": list_voc2012_objects,
    "stanford40": list_stanford40,
    "har15": list_har15,
}


def list_people(data: Path, source: str) -> Iterator[Person]:
    return SOURCES[source](data / "people" / source.removesuffix("-objects"))


class ImageDescriber:
    """The networks of the model `everyday`, applied to a still image."""

    def __init__(self) -> None:
        device = torch.device("cpu")
        self.detr = Detr(fetch_backbone_file(DETR_WEIGHTS), device)
        self.encoder = XClipImageEncoder(fetch_backbone_file(XCLIP_WEIGHTS), device)
        weights = read_card("jhmdb").directory / SEGMENTER_FILE
        self.segmenter = load_weights(PyramidSegmenter(), weights)

    @torch.inference_mode()
    def describe_person(self, person: Person, degrade: bool) -> np.ndarray | None:
        """Return the pose descriptor followed by the appearance, or None if nobody is found."""
        random = np.random.default_rng(zlib.crc32(person.key.encode()))
        image, box = Image.open(person.path).convert("RGB"), person.box
        if box is None:
            scale = 240 / min(image.size)
        else:  # the surroundings alone take a third of the time of the whole image
            long_side = (box[2:] - box[:2]).max()
            region = box + 0.25 * long_side * np.array([-1, -1, 1, 1])
            region = region.clip(0, image.size * 2).round()
            image, box = image.crop(tuple(region)), box - np.tile(region[:2], 2)
            scale = random.uniform(80, 170) / long_side
        pixels = resize_image(image, scale)
        pyramid = self.detr.compute_pyramid(torch.from_numpy(pixels[None]))
        if box is None:
            boxes, scores, _ = (x[0].numpy() for x in self.detr.detect_people(pyramid))
            if scores.max() < 0.7:
                return None
            areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
            box = boxes[np.argmax(areas * (scores >= 0.7))] * (image.size * 2)
        parts = compute_part_maps(self.segmenter(pyramid), *pixels.shape[:2])[0].numpy()
        pose = compute_pose_descriptor(parts, box * scale)
        # People in video are often small, so a third of the crops come from 40 to 140 pixels.
        scale = 1.0
        if degrade and random.random() < 1 / 3:
            scale = min(random.uniform(40, 140) / (box[2:] - box[:2]).max(), 1)
        crop = crop_person(resize_image(image, scale), box * scale, CROP_SIZE)
        return np.concatenate([pose, self.encoder(torch.tensor(crop[None]))[0].numpy()])


def resize_image(image: Image.Image, scale: float) -> np.ndarray:
    size = [max(round(side * scale), 8) for side in image.size]
    return np.array(image.resize(size, Image.Resampling.BILINEAR))


def read_features(cache: Path, source: str) -> dict[str, np.ndarray | None]:
    """Read the cached features of a source's people, by key."""
    paths = sorted((cache / source).glob("*.pickle"))
    return {key: row for path in paths for key, row in pickle.loads(path.read_bytes()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("sources", nargs="*", default=list(SOURCES))
    args = parser.parse_args()
    torch.set_num_threads(1)
    describer = ImageDescriber()
    for source in args.sources:
        (args.cache / source).mkdir(parents=True, exist_ok=True)
        cached = read_features(args.cache, source)
        people = [x for x in list_people(args.data, source) if x.key not in cached]
        for number, batch in enumerate(batched(people, 200, strict=False)):
            rows = {p.key: describer.describe_person(p, source != "har15") for p in batch}
            partial_path = args.cache / source / f"{len(cached) + 200 * number:06}.partial"
            partial_path.write_bytes(pickle.dumps(rows))
            partial_path.replace(partial_path.with_suffix(".pickle"))
            print(f"{source}: {200 * number + len(batch)} of {len(people)}", flush=True)


if __name__ == "__main__":
    main()
