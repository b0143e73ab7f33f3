"""Two models share a feature digest exactly when their tracks and embeddings are the same."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tubeflow.errors import ModelError
from tubeflow.networks.loading.model_card import CARD_FILE, SCORER_FILE, SEGMENTER_FILE, read_card


@pytest.mark.parametrize(
    ("net", "file_name", "tensor_prefix", "expected_equal"),
    [
        ("light", SCORER_FILE, "chain.nets.2.", True),
        ("light", SCORER_FILE, "chain.streams.2.", True),
        ("light", SCORER_FILE, "chain.streams.0.", False),
        ("light", SCORER_FILE, "chain.streams.1.", False),
        ("light", SCORER_FILE, "single_shot.motion.", False),
        ("light", SCORER_FILE, "boxes.", False),
        ("light", SEGMENTER_FILE, "classify.", False),
        ("descriptors", SCORER_FILE, "boxes.", True),
        ("descriptors", SEGMENTER_FILE, "classify.", False),
        ("c3d", SCORER_FILE, "chain.nets.2.", False),
    ],
)
def test_feature_digest_covers_only_the_weights_before_the_head(
    tmp_path, net, file_name, tensor_prefix, expected_equal
):
    directory = shutil.copytree(read_card("jhmdb").directory, tmp_path / "model")
    fields = json.loads((directory / CARD_FILE).read_text()) | {"network": {"net": net}}
    (directory / CARD_FILE).write_text(json.dumps(fields))
    card = read_card(directory)
    digest, feature_digest = card.digest, card.feature_digest

    tensors = load_file(directory / file_name)
    name = next(
        name for name in sorted(tensors) if name.startswith(tensor_prefix) and tensors[name].ndim
    )
    save_file(tensors | {name: tensors[name] + 1}, directory / file_name)
    assert read_card(directory).digest != digest
    assert (read_card(directory).feature_digest == feature_digest) == expected_equal


def test_feature_digest_raises_model_error_for_corrupt_weights(tmp_path):
    directory = shutil.copytree(read_card("jhmdb").directory, tmp_path / "model")
    (directory / SCORER_FILE).write_bytes(b"truncated")
    with pytest.raises(ModelError, match="is corrupt"):
        _ = read_card(directory).feature_digest
