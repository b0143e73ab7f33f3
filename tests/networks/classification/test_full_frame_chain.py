"""The chained paper's networks, crops and checkpoint import."""

from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tubeflow.errors import ModelError
from tubeflow.networks.classification.full_frame_clips import (
    compute_clip_logits,
    crop_clip,
    sample_windows,
)
from tubeflow.networks.classification.full_frame_streams import (
    FullFrameStream,
    build_full_frame_chain,
    get_weighted_layers,
    load_pretrained_streams,
)
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.segmentation.body_parts import PART_COLOURS, PART_NAMES
from tubeflow.networks.segmentation.fastnet import FastNet

CUES = ("pose", "flow", "rgb")
create_small_options = partial(NetworkOptions, net="c3d", width=1 / 32, size=32)


def create_random_clips(seed, frame_count=16):
    generator = torch.Generator().manual_seed(seed)
    return {cue: 255 * torch.rand(2, 3, frame_count, 32, 32, generator=generator) for cue in CUES}


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts_match_published_networks():
    with torch.device("meta"):
        c3d = FullFrameStream("rgb", NetworkOptions(net="c3d", fuse_at="fc7"))
        small = build_full_frame_chain(101, NetworkOptions(net="c3d-small", streams="rgb"))
        vgg = build_full_frame_chain(1000, NetworkOptions(net="tsn", streams="rgb", size=224))
    assert count_parameters(c3d) == 77_995_776
    assert count_parameters(small) == pytest.approx(17.5e6, rel=0.005)
    assert count_parameters(vgg) == 138_357_544
    assert count_parameters(FastNet(NetworkOptions(net="c3d")).encoder) == 14_714_688


@pytest.mark.parametrize("fuse_at", ["fc6", "fc7"])
@pytest.mark.parametrize("net", ["c3d", "c3d-small", "tsn"])
@pytest.mark.parametrize("order", [CUES, CUES[::-1]])
def test_cue_affects_only_its_link_and_later_links(net, fuse_at, order):
    torch.manual_seed(0)
    chain = build_full_frame_chain(
        5, create_small_options(net=net, fuse_at=fuse_at, streams=order, width=1 / 8)
    ).eval()
    before = chain(create_random_clips(0))
    for position, cue in enumerate(order):
        after = chain(create_random_clips(0) | {cue: create_random_clips(1)[cue]})
        changed = [not a.equal(b) for a, b in zip(before, after, strict=True)]
        assert changed == [link >= position for link in range(3)]


@pytest.mark.parametrize("fusion", ["chain", "concatenation"])
def test_last_link_backpropagates_to_first_stream(fusion):
    torch.manual_seed(0)
    chain = build_full_frame_chain(5, create_small_options(fusion=fusion))
    logits = chain(create_random_clips(0))
    torch.nn.functional.cross_entropy(logits[-1], torch.tensor([0, 1])).backward()
    assert len(logits) == (3 if fusion == "chain" else 1)
    assert get_weighted_layers(chain.streams[0])["conv1a"].weight.grad.abs().sum() > 0


@pytest.mark.parametrize("frames", [1, 4, 12, 32])
def test_chain_accepts_any_clip_length(frames):
    chain = build_full_frame_chain(5, create_small_options(frames=frames, streams="rgb")).eval()
    assert chain(create_random_clips(0, frames))[0].shape == (2, 5)


def test_flip_negates_horizontal_flow_and_swaps_parts():
    clip = torch.zeros(2, 8, 10, 7, dtype=torch.uint8)
    clip[..., 3:6] = 150
    clip[:, :, 0, 0], clip[:, :, 0, 6] = 200, PART_NAMES.index("left hand")
    unflipped, flipped = (crop_clip(clip, 8, (0, 0), flip, 8) for flip in (False, True))
    assert unflipped["flow"][:, 0, 0, 0].tolist() == [150, 150, 150]
    assert flipped["flow"][:, 0, 0, 0].tolist() == [106, 150, 150]
    assert flipped["rgb"][0, 0, 0, -1] == 200
    right_hand = PART_COLOURS[PART_NAMES.index("right hand")]
    assert flipped["pose"][:, 0, 0, -1].tolist() == right_hand.tolist()


def test_ten_crops_are_averaged_before_softmax():
    torch.manual_seed(0)
    chain, size = build_full_frame_chain(3, create_small_options()).eval(), 32
    clip = np.random.default_rng(0).integers(
        16, size=(16, *create_small_options().frame_stack_shape), dtype=np.uint8
    ) * np.uint8([15] * 6 + [1])
    positions = [(0, 0), (0, 1), (1, 0), (1, 1), (0.5, 0.5)]
    crops = [
        crop_clip(torch.tensor(clip), size, position, flip, size)
        for position in positions
        for flip in (0, 1)
    ]
    crop_logits = [chain({cue: x[None] for cue, x in cues.items()})[-1] for cues in crops]
    logits = compute_clip_logits(chain, [clip], size, 10)[-1]
    np.testing.assert_allclose(logits, torch.stack(crop_logits).mean(0).detach(), atol=1e-5)


def test_sample_windows_selects_frames_for_each_sampling():
    assert [window[[0, -1]].tolist() for window in sample_windows(40, 16, "consecutive")] == [
        [0, 15], [8, 23], [16, 31], [24, 39],
    ]  # fmt: skip
    assert sample_windows(40, 16, "alternate")[1].tolist() == list(range(8, 40, 2))
    scattered = sample_windows(400, 16, "scattered")[0]
    assert (np.diff(scattered) > 0).all() and np.ptp(scattered) > 200
    assert (sample_windows(90, 15, "segments")[0].reshape(3, 5)[:, 0] // 29).tolist() == [0, 1, 2]
    assert sample_windows(3, 5, "consecutive")[0].tolist() == [0, 1, 2, 2, 2]


LAYOUTS = {
    "named": ["conv1", "conv2", *(f"conv{n}{x}" for n in "345" for x in "ab"), "fc6", "fc7"],
    "numbered": [f"features.{n}" for n in (0, 3, 6, 8, 11, 13, 16, 18)]
    + ["classifier.0", "classifier.3"],
}


def create_checkpoint(names):
    torch.manual_seed(1)
    layers = get_weighted_layers(FullFrameStream("rgb", create_small_options(fuse_at="fc7")))
    return {
        f"{name}.{field}": torch.randn_like(getattr(layer, field))
        for name, layer in zip(names, layers.values(), strict=True)
        for field in ("weight", "bias")
    }


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_checkpoint_initializes_every_stream(tmp_path, layout, suffix):
    names, path = LAYOUTS[layout], tmp_path / f"sports{suffix}"
    weights = create_checkpoint(names)
    (save_file if suffix == ".safetensors" else torch.save)(weights, path)
    chain = build_full_frame_chain(3, create_small_options())
    load_pretrained_streams(chain, path)
    for position, stream in enumerate(chain.streams):
        for name, layer in zip(names, get_weighted_layers(stream).values(), strict=False):
            assert layer.weight.equal(weights[f"{name}.weight"])
        fc7, start = (
            get_weighted_layers(chain.nets[position])["fc7"].weight,
            chain.get_feature_offset(position),
        )
        assert fc7[:, start : start + stream.width].equal(weights[f"{names[-1]}.weight"])


def test_shape_mismatch_raises_with_layer_name(tmp_path):
    weights = create_checkpoint(LAYOUTS["named"]) | {"conv3b.weight": torch.zeros(7, 8, 3, 3, 3)}
    torch.save({"state_dict": weights}, tmp_path / "wide.pth")
    with pytest.raises(ModelError, match=r"conv3b has shape \(7, 8, 3, 3, 3\)"):
        load_pretrained_streams(
            build_full_frame_chain(3, create_small_options()), tmp_path / "wide.pth"
        )


@pytest.mark.parametrize("content", ["module", "text"])
def test_checkpoint_that_is_not_a_state_dict_raises(tmp_path, content):
    path = tmp_path / "whole.pth"
    torch.save(torch.nn.Linear(1, 1), path) if content == "module" else path.write_text("hello")
    with pytest.raises(ModelError, match="not a file of plain weights"):
        load_pretrained_streams(build_full_frame_chain(3, create_small_options()), path)
