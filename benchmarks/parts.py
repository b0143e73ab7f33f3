"""Score a body-part segmenter on Pascal-Person-Part, after training a new one if asked.

python benchmarks/parts.py PEOPLE [--train DIRECTORY]

PEOPLE contains pascal-person-part/ and, for training, lsp/ and lspet/.
"""

import argparse
from pathlib import Path
from statistics import mean

from rich.progress import Progress, track

from tubeflow.networks.loading.model_card import SEGMENTER_FILE
from tubeflow.networks.loading.model_loader import load_model
from tubeflow.networks.loading.weights import save_weights
from tubeflow.storage.datasets.image_datasets import read_lsp, read_pascal
from tubeflow.tasks.training.segmenter_trainer import (
    cache_features,
    compute_pascal_iou,
    fit_segmenter,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("people", type=Path)
    parser.add_argument(
        "--train", type=Path, help="output directory for the weights and 9 GB of cached features"
    )
    args = parser.parse_args()

    networks = load_model("jhmdb").pyramid_networks
    detr, segmenter = networks.backbone, networks.segmenter
    if args.train:
        examples = read_pascal(args.people, "train") + read_lsp(args.people)
        feature_paths = cache_features(track(examples, "Features"), detr, args.train / "features")
        with Progress() as bar:
            task = bar.add_task("Training")
            segmenter = fit_segmenter(
                feature_paths,
                detr.device,
                args.train / "checkpoint.pt",
                on_step=lambda step, step_count, _: bar.update(
                    task, completed=step, total=step_count
                ),
            )
        save_weights(segmenter, args.train / SEGMENTER_FILE)

    iou = compute_pascal_iou(track(read_pascal(args.people, "val"), "Scoring"), detr, segmenter)
    for part, percent in {**iou, "mean": mean(iou.values())}.items():
        print(f"{part:<12}{percent:5.1f}")


if __name__ == "__main__":
    main()
