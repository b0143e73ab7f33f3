"""Compares the int8 backbones with float32 on frames of the demo video."""

import os

import pytest
import torch

from tubeflow.demo import get_demo_video_path
from tubeflow.errors import ModelError
from tubeflow.networks.backbones.detr import Detr
from tubeflow.networks.backbones.weight_files import (
    DETR_WEIGHTS,
    XCLIP_WEIGHTS,
    fetch_backbone_file,
)
from tubeflow.networks.backbones.xclip_image import XClipImageEncoder
from tubeflow.storage.video import Source, read_images

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def images():
    frames = read_images(Source("demo", get_demo_video_path()), {60: None, 120: None}, (224, 224))
    return torch.stack([torch.tensor(rgb) for _, rgb in frames])


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@torch.inference_mode()
def test_int8_pyramid_is_close_to_float32(images):
    exact, quantized = (
        Detr(fetch_backbone_file(DETR_WEIGHTS), CPU, is_exact).compute_pyramid(images)
        for is_exact in (True, False)
    )
    assert all(
        0 < compute_relative_error(*levels) < 0.15 for levels in zip(quantized, exact, strict=True)
    )


@torch.inference_mode()
def test_int8_embedding_is_close_to_float32_and_independent_of_batch(images):
    exact, quantized = (
        XClipImageEncoder(fetch_backbone_file(XCLIP_WEIGHTS), CPU, is_exact)
        for is_exact in (True, False)
    )
    assert 0 < compute_relative_error(quantized(images), exact(images)) < 0.2
    torch.testing.assert_close(quantized(images[:1]), quantized(images)[:1])


def test_runtime_telemetry_is_disabled(images, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    XClipImageEncoder(fetch_backbone_file(XCLIP_WEIGHTS), CPU)(images)
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_unwritable_cache_raises_model_error(images, monkeypatch, tmp_path):
    encoder = XClipImageEncoder(fetch_backbone_file(XCLIP_WEIGHTS), CPU)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(ModelError, match="XDG_CACHE_HOME"):
        encoder(images)
