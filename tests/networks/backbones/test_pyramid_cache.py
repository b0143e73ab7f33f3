import pytest
import torch
from safetensors.torch import load_file, save_file

from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.pyramid_cache import cache_pyramids
from tubeflow.networks.backbones.weight_files import DETR_WEIGHTS, fetch_backbone_file

CPU = torch.device("cpu")
IMAGES = torch.arange(64 * 64 * 3).reshape(1, 64, 64, 3).byte()


@pytest.fixture(scope="module")
def float32_detr():
    return Detr(fetch_backbone_file(DETR_WEIGHTS), CPU, exact=True)


def test_same_backbone_reuses_cached_pyramid(float32_detr, tmp_path):
    (path,) = cache_pyramids(IMAGES, float32_detr, tmp_path)
    inode = path.stat().st_ino
    reloaded_detr = Detr(fetch_backbone_file(DETR_WEIGHTS), CPU, exact=True)
    assert cache_pyramids(IMAGES, reloaded_detr, tmp_path) == [path]
    assert path.stat().st_ino == inode


def test_other_precision_recomputes_pyramid(float32_detr, tmp_path):
    int8_detr = Detr(fetch_backbone_file(DETR_WEIGHTS), CPU)
    (float32_path,) = cache_pyramids(IMAGES, float32_detr, tmp_path)
    (int8_path,) = cache_pyramids(IMAGES, int8_detr, tmp_path)
    assert int8_path.read_bytes() != float32_path.read_bytes()


def test_other_weights_recompute_pyramid(float32_detr, tmp_path):
    weights, weights_path = load_file(fetch_backbone_file(DETR_WEIGHTS)), tmp_path / "weights"
    save_file({name: (x * 1.01).to(x.dtype) for name, x in weights.items()}, weights_path)
    (original_path,) = cache_pyramids(IMAGES, float32_detr, tmp_path)
    (modified_path,) = cache_pyramids(IMAGES, Detr(weights_path, CPU, exact=True), tmp_path)
    assert modified_path.read_bytes() != original_path.read_bytes()
