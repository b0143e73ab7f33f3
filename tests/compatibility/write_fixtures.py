"""Write `fixtures/` with the code of commit d8184c3. It does not run on later versions.

    git worktree add ../release d8184c3
    python -m venv ../release/.venv && ../release/.venv/bin/pip install ../release
    ../release/.venv/bin/python -P tests/compatibility/write_fixtures.py ../release

The fixtures stand for users' existing data: never regenerate them to make a test pass.

The models do not use the shipped weights, which may change. Each tensor repeats a short sequence,
so 12 MB of weights in the real format compress to a few kilobytes. The stores are the output of
`detect` on generated clips, with every path replaced by one under /fixture.
"""

import argparse
import hashlib
import json
import re
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import torch

from tubeflow import flows
from tubeflow.networks.card import Card, read_card
from tubeflow.networks.deep_model import Chains
from tubeflow.networks.deep_streams import deep_chain
from tubeflow.networks.fastnet import FastNet
from tubeflow.networks.model import Scorer, save_model, save_weights
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.segmenter import Segmenter
from tubeflow.storage.store import Store
from tubeflow.storage.tables import VideoResult
from tubeflow.tasks.summary import VideosFailed

OUTPUT_DIRECTORY = Path(__file__).parent / "fixtures"
LABELS = ("golf", "walk")
FRAME_COUNT = 10
#: Prime, so that the rows of a weight matrix differ.
WEIGHT_PERIOD = 127
NETWORKS = {
    "default": NetworkOptions(),
    "paper": NetworkOptions(
        net="c3d", width=1 / 64, size=32, frames=4, parts_width=1 / 64, parts_size=48
    ),
}
CARD_SETTINGS = {"default": (), "paper": ("people.boxes=parts", "link.labels=one")}
#: With these, an untrained model produces tubes in a short clip.
LINK_SETTINGS = ["link.start_score=0", "link.shortest_s=0", "link.no_action_weight=0"]
RUN_SETTINGS = {
    "default": [*LINK_SETTINGS, "people.min_confidence=0.01", "people.max_people=2"],
    "paper": [*LINK_SETTINGS, "flow=fast", "testing.crops=1"],
}


def write_clip(path: Path, codec: str, speed_px: int) -> None:
    """Write a figure of rectangles that moves over a plain background."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, width=160, height=120)
        for index in range(FRAME_COUNT):
            image, x = np.full((120, 160, 3), (150, 190, 150), np.uint8), 75 + speed_px * index
            image[14:28, x - 6 : x + 6] = 225, 175, 145
            image[28:66, x - 11 : x + 11] = 200, 40, 40
            image[30:64, x - 18 : x - 13] = image[30:64, x + 13 : x + 18] = 225, 175, 145
            image[66:110, x - 10 : x - 2] = image[66:110, x + 2 : x + 10] = 30, 40, 110
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def set_periodic_weights(module: torch.nn.Module) -> torch.nn.Module:
    """Fill each randomly initialized parameter with a periodic sequence at He's scale."""
    sequence = np.random.default_rng(0).permutation(WEIGHT_PERIOD) / (WEIGHT_PERIOD - 1) * 2 - 1
    for parameter in module.parameters():
        if parameter.unique().numel() > 1:
            fan_in = parameter[0].numel() if parameter.ndim > 1 else 1024
            scale = 2.0 ** round(np.log2(6 / fan_in) / 2)
            values = np.resize(scale * sequence, tuple(parameter.shape))
            parameter.data.copy_(torch.from_numpy(values))
    return module


def write_model(directory: Path, preset: str) -> None:
    options = NETWORKS[preset]
    torch.manual_seed(0)
    if preset == "default":
        segmenter, scorer = Segmenter(), Scorer(len(LABELS), options)
    else:
        segmenter, scorer = FastNet(options), Chains([deep_chain(len(LABELS), options)], options)
    card = Card(
        folder=directory, name=f"fixture-{preset}", labels=LABELS, network=options,
        settings=CARD_SETTINGS[preset], training={"dataset": "none"}, trained_on={},
    )  # fmt: skip
    directory.mkdir(parents=True)
    save_weights(set_periodic_weights(segmenter), directory / "segmenter.safetensors")
    save_model(card, directory / "segmenter.safetensors", set_periodic_weights(scorer))


def write_store(root: Path, preset: str) -> None:
    store_directory, model_directory = root / "stores" / preset, root / "models" / preset
    try:
        flows.detect(
            root / "videos", store_directory, str(model_directory), RUN_SETTINGS[preset], workers=1
        )
    except VideosFailed as error:
        assert list(error.summary.failures) == ["empty.mp4"], error.summary.failures
    with Store.writing(store_directory) as store:
        store.remember(model=f"/fixture/models/{preset}", roots=["/fixture/videos"])
        store.commit(
            VideoResult(replace(record, path=f"/fixture/videos/{record.video}"))
            for record in store.records.values()
        )
    shutil.rmtree(store_directory / "reports")
    (store_directory / ".lock").unlink(missing_ok=True)


def describe_store(directory: Path) -> dict:
    """Return what this version reads from a store, with each array as the hash of its bytes."""

    def describe_fields(instance: object, names: str) -> dict:
        values = {name: getattr(instance, name) for name in names.split()}
        return {
            name: f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"
            if isinstance(value, np.ndarray)
            else value
            for name, value in values.items()
        }

    store = Store(directory)
    return {
        name: {
            "record": vars(record),
            "detections": describe_fields(
                store.detections(record), "frames boxes scores no_action start_s stop_s shot"
            ),
            "tubes": [
                describe_fields(tube, "label score start_frame boxes scores actor_id")
                for tube in store.tubes([record])[name]
            ],
        }
        for name, record in store.records.items()
    }


def write_doc_examples(checkout: Path) -> None:
    lines = ["# The Python examples of the documentation at commit d8184c3, verbatim, by page."]
    for page in [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]:
        if blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            strings = ", ".join(f"'''\n{block}'''" for block in blocks)
            lines.append(f"{page.stem} = [{strings}]")
    (OUTPUT_DIRECTORY / "doc_examples.toml").write_text("\n\n".join(lines) + "\n", "utf-8")


def clear_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of commit d8184c3")
    checkout = parser.parse_args().checkout
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    write_doc_examples(checkout)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        write_clip(root / "videos/clip.mp4", "libx264", speed_px=2)
        write_clip(root / "videos/camera 2/left.avi", "mpeg4", speed_px=-3)
        (root / "videos/empty.mp4").touch()
        for preset in NETWORKS:
            write_model(root / "models" / preset, preset)
            write_store(root, preset)
            card = read_card(root / "models" / preset)
            print(f"{preset}: digest {card.digest}, segmenter_digest {card.segmenter_digest}")
        contents = {preset: describe_store(root / "stores" / preset) for preset in NETWORKS}
        text = json.dumps(contents, indent=1) + "\n"
        (OUTPUT_DIRECTORY / "store_contents.json").write_text(text, "utf-8")
        with tarfile.open(OUTPUT_DIRECTORY / "d8184c3.tar.xz", "w:xz") as archive:
            for directory in ("videos", "models", "stores"):
                archive.add(root / directory, directory, filter=clear_owner)


if __name__ == "__main__":
    main()
