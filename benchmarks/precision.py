"""Time the backbones in int8 and float32, and measure the quantization error.

python benchmarks/precision.py PEOPLE [--calibrate]

PEOPLE contains pascal-person-part/. --calibrate first measures the activation statistics on 48 of
its training images, and overwrites the package's activations.safetensors.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

from tubeflow.networks.backbones.activation_statistics import measure_activations
from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.frozen_layers import STATISTICS_FILE
from tubeflow.networks.backbones.weight_files import (
    DETR_WEIGHTS,
    XCLIP_WEIGHTS,
    fetch_backbone_files,
)
from tubeflow.networks.backbones.xclip_image import CROP_SIZE, XClipImageEncoder
from tubeflow.storage.datasets.image_datasets import read_pascal


def read_images(directory: Path, split: str, count: int, size: tuple[int, int]) -> torch.Tensor:
    examples = read_pascal(directory, split)
    selected = examples[:: len(examples) // count][:count]
    images = [Image.open(example.image_path).convert("RGB").resize(size) for example in selected]
    return torch.from_numpy(np.stack(images))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("people", type=Path)
    parser.add_argument("--calibrate", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    files, cpu = fetch_backbone_files(), torch.device("cpu")
    if args.calibrate:
        statistics = measure_activations(read_images(args.people, "train", 48, (320, 240)), files)
        save_file(statistics, STATISTICS_FILE)

    def load_detr(exact: bool):
        detr = Detr(files[DETR_WEIGHTS], cpu, exact)
        return lambda batch: detr.compute_pyramid(batch).middle.movedim(1, -1).flatten(0, -2)

    def load_xclip(exact: bool):
        return XClipImageEncoder(files[XCLIP_WEIGHTS], cpu, exact)

    for name, load_network, size in (
        ("DETR", load_detr, (320, 240)),
        ("X-CLIP", load_xclip, (CROP_SIZE, CROP_SIZE)),
    ):
        inputs, results, durations_ms = read_images(args.people, "val", 24, size), [], []
        for network in map(load_network, (True, False)):
            network(inputs[:4])
            start = time.perf_counter()
            results.append(torch.cat([network(batch) for batch in inputs.split(4)]))
            durations_ms.append(1000 * (time.perf_counter() - start) / len(inputs))
        error = (results[1] - results[0]).square().mean() / results[0].var(0).mean()
        print(
            f"{name}: {durations_ms[0]:.0f} ms in float32, {durations_ms[1]:.0f} ms in int8, "
            f"which adds {error:.1%} to the features' variance"
        )


if __name__ == "__main__":
    main()
