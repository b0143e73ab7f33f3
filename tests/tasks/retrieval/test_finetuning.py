import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from tubeflow.cli import app
from tubeflow.errors import ConfigurationError, DatasetError, ModelError
from tubeflow.networks.loading.model_card import FEW_SHOT_FILE, read_card
from tubeflow.networks.loading.model_loader import load_model
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.inference.action_scoring import score_tracks
from tubeflow.tasks.retrieval import finetuning
from tubeflow.tasks.retrieval.example_readers import read_annotated_examples, read_example_table
from tubeflow.tasks.retrieval.examples import Example, parse_time
from tubeflow.tasks.retrieval.few_shot import select_examples
from tubeflow.tasks.retrieval.finetuning import finetune_model

HEADER = "video,start_s,stop_s,label,actor_id,accepted\n"


@pytest.fixture(autouse=True)
def use_meaningless_label_names(monkeypatch):
    """Replace the text prior with noise, so that only the examples identify an action."""
    noise = np.random.default_rng(0).normal(size=(9, 768)).astype("f4")
    monkeypatch.setattr(finetuning, "load_query_weights", lambda texts: (noise[: len(texts)], 0))


def build_examples(label, video_indices, **fields):
    return [Example(f"v{i}.mp4", 2, 4, label, f"row {i}", **fields) for i in video_indices]


def score_video(collection, model, video):
    config, records = RunConfig.load_for_model(model, []), [collection.records[video]]
    return score_tracks(
        collection.store.read_tracks(records)[video],
        collection.store.read_embeddings(records)[video],
        load_model(model), config.labels, config.settings.people,
    )  # fmt: skip


def assert_detects_actor(detections, column):
    is_actor, distances_s = detections.actor_ids == 1, abs(detections.start_s - 3)
    assert detections.scores[is_actor & (distances_s < 0.5), column].min() > 0.8
    assert detections.scores[~is_actor | (distances_s > 1.8), column].max() < 0.3


def test_finetune_command_adds_labels_and_infers_the_actor(collection, descriptor_model, tmp_path):
    rows = [f"v{i}.mp4,2,0:04,{'ride' if i < 5 else 'climb'},,\n" for i in (0, 1, 2, 5, 6, 7)]
    (tmp_path / "a.csv").write_text(HEADER + "".join(rows))
    model = tmp_path / "model"
    arguments = ["finetune", tmp_path / "a.csv", "--out", model, "--store", collection.store.root]
    output = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout
    assert ["ride", "3", "3", "1.00", "1.00"] in [
        line.split()[:5] for line in output.splitlines()
    ], output
    card, base = read_card(model), read_card(descriptor_model)
    assert (card.format, card.labels) == (3, ("stand", "wave", "ride", "climb"))
    assert (card.feature_digest, card.settings) == (base.feature_digest, base.settings)
    assert card.trained_on["v5.mp4"] == "f5"
    assert "added_labels" not in json.loads((descriptor_model / "card.json").read_text())
    detections = score_video(collection, model, "v3.mp4")
    assert_detects_actor(detections, 2)
    assert detections.scores[:, 3].max() < 0.3
    base_scores = score_video(collection, descriptor_model, "v3.mp4").scores
    np.testing.assert_allclose(detections.scores[:, :2], base_scores, atol=1e-6)


def test_finetune_on_person_clip_model_keeps_scores_exclusive(write_collection, tmp_path):
    streams = load_model("jhmdb").heads.chain.streams
    embedding_size = 2 + streams[0].width + streams[1].width + 2 * 768
    collection = write_collection(tmp_path / "store", "jhmdb", embedding_size)
    finetune_model(collection, build_examples("ride", range(3)), tmp_path / "model", False)
    assert read_card(tmp_path / "model").feature_digest == read_card("jhmdb").feature_digest
    detections = score_video(collection, tmp_path / "model", "v3.mp4")
    assert_detects_actor(detections, -1)
    assert detections.scores.sum(1).max() <= 1 + 1e-5


def test_finetune_in_place_keeps_other_added_labels(collection, tmp_path):
    examples = build_examples("ride", range(3)) + build_examples("climb", range(5, 8))
    finetune_model(collection, examples, tmp_path, False)
    first_digest = read_card(tmp_path).digest
    climb_scores = score_video(collection, tmp_path, "v9.mp4").scores[:, 3]
    collection = replace(collection, config=RunConfig.load_for_model(tmp_path, []))
    with pytest.raises(ConfigurationError, match="--replace"):
        finetune_model(collection, examples, tmp_path, False)
    finetune_model(collection, build_examples("ride", range(4)), tmp_path, True)
    card = read_card(tmp_path)
    assert card.added_labels == ("climb", "ride") and card.digest != first_digest
    assert card.training["base_model"] == "base"
    new_scores = score_video(collection, tmp_path, "v9.mp4").scores[:, 2]
    np.testing.assert_allclose(new_scores, climb_scores, atol=1e-5)

    (tmp_path / FEW_SHOT_FILE).write_bytes(b"corrupt")
    with pytest.raises(ModelError, match="does not match the card"):
        load_model(tmp_path)
    (tmp_path / FEW_SHOT_FILE).unlink()
    with pytest.raises(ModelError, match=FEW_SHOT_FILE):
        read_card(tmp_path)


def test_rejected_examples_lower_the_scores_of_similar_windows(collection, tmp_path):
    examples, peaks = build_examples("ride", (0, 1, 2, 5), actor_id=1), []
    for rejected in [], build_examples("ride", (6, 7, 8), actor_id=1, is_accepted=False):
        metrics = finetune_model(collection, examples + rejected, tmp_path, True)["ride"]
        assert (metrics.negative_count, metrics.precision is None) == (len(rejected), not rejected)
        peaks.append(score_video(collection, tmp_path, "v9.mp4").scores[:, -1].max())
    assert peaks[1] < peaks[0] / 2


def test_finetune_refuses_store_that_has_only_examples(collection, tmp_path):
    collection = replace(collection, records={"v0.mp4": collection.records["v0.mp4"]})
    examples = [Example("v0.mp4", start_s, 9, "a", "") for start_s in (0, 1, 2)]
    with pytest.raises(DatasetError, match="people who do something else"):
        finetune_model(collection, examples, tmp_path / "model", False)
    assert not (tmp_path / "model").exists()


def test_select_examples_merges_rows_and_requires_three_examples():
    examples = build_examples("Ride", range(4)) + build_examples("WAVE", range(3))
    examples += build_examples("ride", [3], is_accepted=False)
    selected = select_examples(examples, ["wave"])
    assert [(x.label, x.is_accepted) for x in selected] == [("Ride", True)] * 3 + [("Ride", False)]
    with pytest.raises(DatasetError, match=r"row 1: .* needs 3 accepted examples, and has 2"):
        select_examples(examples[1:], ["wave"])
    with pytest.raises(DatasetError, match="another name"):
        select_examples(examples, ["wave", "ride"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("75", 75),
        ("1:15", 75),
        ("00:01:15.5", 75.5),
        (" 75,5 ", 75.5),
        ("90:00", 5400),
        (1e-5, 1e-5),
    ],
)
def test_parse_time(text, expected):
    assert parse_time(text) == expected


@pytest.mark.parametrize("text", ["", "-1", "1:75", "nan", "1:2:3:4", "1e9", float("inf")])
def test_parse_time_rejects_other_text(text):
    with pytest.raises(ConfigurationError, match="not a time"):
        parse_time(text)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "v1.mp4,1.5,1:15,'=é,1,false\n",
        "\ufeffsep=;\r\nVideo;Start_s;Stop_s;Label;Actor ID;Accepted;\r\n"
        'v1;1,5;00:01:15;"\'=é";1;FALSE;\r\n;;;;;;\r\n',
        "video\tstart\tend\tlabel\tactor_id\taccepted\tnote\nv1.mp4\t1.5\t75\t=é\t1.0\tno\tx\n",
    ],
)
def test_read_example_table_accepts_spreadsheet_dialects(collection, tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    (example,) = read_example_table(tmp_path / "a.csv", collection)
    assert replace(example, location="") == Example("v1.mp4", 1.5, 75, "=é", "", 1, False)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("other.mp4,1,2,a,,", "'other.mp4' is not one video"),
        ("old.mp4,1,2,a,,", "has no embeddings"),
        ("v1.mp4,20,30,a,,", "nobody is tracked in v1.mp4 from 20 s to 30 s"),
        ("v1.mp4,1,2,a,5,", "actor_id 5 is not tracked"),
        ("v1.mp4,2,1,a,,", "stop_s=1 must be greater"),
        ("v1.mp4,soon,2,a,,", "'soon' is not a time"),
        ("v1.mp4,1,2,,,", "label is empty"),
        ("v1.mp4,1,2,a,x,", "actor_id must be"),
        ("v1.mp4,1,2,a,,maybe", "accepted must be"),
    ],
)
def test_invalid_example_names_its_row(collection, tmp_path, row, message):
    (tmp_path / "a.csv").write_text(f"{HEADER}v0.mp4,1,2,a,,\nv2.mp4,1,2,a,,\n{row}\n")
    with pytest.raises(DatasetError, match=rf"a\.csv, row 4: .*{message}"):
        examples = read_example_table(tmp_path / "a.csv", collection)
        finetune_model(collection, examples, tmp_path / "model", False)


def test_annotated_tubes_select_the_overlapping_track(collection, make_video, tmp_path):
    videos_directory = collection.store.root.parent / "videos"
    rows = ["video,tube_id,frame,x1,y1,x2,y2,label"]
    for name, box in ("v0", "88,10,128,80"), ("v1", "60,0,80,20"), ("new", "0,0,9,9"):
        make_video(videos_directory / f"{name}.mp4", frame_count=100)
        rows += [f"{name}.mp4,0,{frame},{box},ride" for frame in range(50, 100)]
    (tmp_path / "tubes.csv").write_text("\n".join(rows))
    arguments = str(tmp_path / "tubes.csv"), videos_directory, 1
    with pytest.raises(DatasetError, match=r"new\.mp4.*--available-only"):
        list(read_annotated_examples(*arguments, False, collection))
    (example,) = read_annotated_examples(*arguments, True, collection)
    assert replace(example, location="") == Example("v0.mp4", 2, 4, "ride", "", 1)
    with pytest.raises(DatasetError, match=r"no columns start_s.*--data"):
        read_example_table(tmp_path / "tubes.csv", collection)
