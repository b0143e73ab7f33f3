import json
from dataclasses import asdict

import numpy as np
import pytest

import ojla
from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.foreign import read_tubes
from tubeflow.storage.formats.video_names import match_videos


def make_tube(start_frame=0, stop_frame=10, box=(0, 0, 10, 10), label=0, score=1.0):
    length = stop_frame - start_frame
    return ojla.Tube(label, score, start_frame, np.tile(box, (length, 1)), np.full(length, score))


def compute_ap(truth, predictions, threshold=0.5, **options):
    return ojla.video_ap({"v": truth}, {"v": predictions}, threshold, **options)[0]


def compute_protocol_aps(truth, predictions, threshold=0.5):
    return [
        compute_ap(truth, predictions, threshold, protocol=name)
        for name in ("ojla", "act", "multisports")
    ]


def test_published_tubes_reproduce_published_video_map(data):
    dataset = load_dataset("ucf101", data / "ucf101")
    truth = {example.source.video: example.tubes for example in dataset.test}
    tubes = read_tubes(data / "detections/ojla-authors-ucf101-24-tubes.mat", dataset.labels)
    video_map = ojla.evaluate(truth, match_videos(tubes, truth), protocol="ojla").video_map
    row = [round(video_map[key], 2) for key in ("0.2", "0.5", "0.6", "0.75", "0.5:0.95")]
    assert row == [71.53, 40.07, 32.68, 13.91, 17.90]


@pytest.mark.parametrize("protocol", ojla.PROTOCOLS)
@pytest.mark.parametrize("source", ["edge cases", "ucf101"])
def test_ground_truth_against_itself_scores_100(request, source, protocol):
    truth = {
        "duplicates": [make_tube(), make_tube(), make_tube(2, 9)],
        "one frame": [make_tube(4, 5, label=1)],
        "none": [],
    }
    if source == "ucf101":
        dataset = load_dataset("ucf101", request.getfixturevalue("data") / "ucf101")
        truth = {example.source.video: example.tubes for example in dataset.test[::3]}
    result = ojla.evaluate(truth, truth, protocol=protocol)
    for table in (result.video_map, result.frame_map, result.spatial_map, result.temporal_map):
        assert list(table.values()) == pytest.approx([100] * 10)
    assert (result.accuracy, result.errors["missed"], result.protocol) == (100, 0, protocol)


def test_tube_iou_follows_protocol():
    predictions, truth = (
        [make_tube(5, 20, (0, 0, 10, 5), score=0.1), make_tube(9, 12)],
        [make_tube()],
    )
    overlaps = [
        ojla.tube_iou(predictions, truth, name)[:, 0] for name in ("ojla", "act", "multisports")
    ]
    np.testing.assert_allclose(
        overlaps, [[5 / 20 / 2, 0], [5 / 20 / 2, 1 / 12], [4 / 19 * 4 / 9, 0]]
    )


def test_only_ojla_protocol_has_strict_threshold():
    assert compute_protocol_aps([make_tube()], [make_tube()], 1.0) == [0, 1, 1]


def test_multisports_has_no_second_choice_and_act_applies_nms():
    truth = [make_tube(), make_tube(box=(2, 0, 12, 10))]
    assert compute_protocol_aps(truth, [make_tube(), make_tube(score=0.5)]) == [1, 0.5, 0.5]


def test_act_integrates_without_precision_envelope():
    truth = [make_tube(), make_tube(20, 30)]
    predictions = [make_tube(50, 60, score=0.9), make_tube(score=0.8), make_tube(20, 30, score=0.7)]
    assert compute_protocol_aps(truth, predictions) == pytest.approx([2 / 3, 5 / 12, 2 / 3])


def test_spatial_and_temporal_overlap_are_evaluated_separately():
    truncated, displaced = [make_tube(0, 3)], [make_tube(box=(50, 0, 60, 10))]
    for overlap, expected in {"tubes": [0, 0], "spatial": [1, 0], "temporal": [0, 1]}.items():
        assert [
            compute_ap([make_tube()], predictions, overlap=overlap)
            for predictions in (truncated, displaced)
        ] == expected


def test_frame_ap_counts_boxes_on_frames_without_ground_truth():
    predictions = {"v": [make_tube(20, 30, score=0.9), make_tube(score=0.5)]}
    assert ojla.frame_ap({"v": [make_tube()]}, predictions) == {0: pytest.approx(0.5)}


def test_missing_videos_are_false_negatives_and_extra_videos_are_ignored():
    truth, predictions = (
        {"a": [make_tube()], "b": [make_tube()]},
        {"a": [make_tube(), make_tube(label=3)], "c": [make_tube()]},
    )
    assert ojla.video_ap(truth, predictions) == {0: 0.5}
    assert ojla.evaluate(truth, predictions).accuracy == 50
    assert set(ojla.evaluate(truth, {}, protocol="act").video_map.values()) == {0}


def test_causes_classifies_each_error_type():
    predictions = [
        make_tube(score=0.5),
        make_tube(),
        make_tube(label=1),
        make_tube(0, 3),
        make_tube(box=(6, 0, 16, 10)),
    ]
    truth, predictions = (
        {"v": [make_tube(), make_tube(90, 99)]},
        {"v": [*predictions, make_tube(40, 50)]},
    )
    categories = ["other", "correct", "class", "time", "localisation", "other"]
    assert ojla.causes(truth, predictions) == {"v": categories}
    assert ojla.causes(truth, predictions, protocol="act")["v"][0] == "suppressed"
    result = json.loads(json.dumps(asdict(ojla.evaluate(truth, predictions))))
    assert result["errors"] == {name: categories.count(name) for name in categories} | {"missed": 1}
    assert result["curves"]["0"]["recall"] == [0.5] * 5


@pytest.mark.parametrize("protocol", ["ojla", "multisports"])
def test_matching_equals_sequential_greedy_matching(protocol):
    rng = np.random.default_rng(0)

    def generate_tubes(tube_count):
        starts, shifts = rng.integers(0, 6, tube_count), rng.uniform(0, 8, tube_count)
        return [
            make_tube(start_frame, start_frame + 12, (x, 0, x + 10, 10), score=rng.random())
            for start_frame, x in zip(starts, shifts, strict=True)
        ]

    for _ in range(100):
        truth, predictions = (
            generate_tubes(5),
            sorted(generate_tubes(8), key=lambda tube: -tube.score),
        )
        is_matched, true_positives = np.zeros(5, bool), []
        for overlaps in ojla.tube_iou(predictions, truth, protocol):
            best_index = np.argmax(overlaps * ~is_matched if protocol == "ojla" else overlaps)
            true_positives.append(overlaps[best_index] > 0.3 and not is_matched[best_index])
            is_matched[best_index] |= true_positives[-1]
        categories = ojla.causes({"v": truth}, {"v": predictions}, 0.3, protocol=protocol)["v"]
        assert [category == "correct" for category in categories] == true_positives


def test_invalid_input_raises_value_error():
    with pytest.raises(ValueError, match="ojla, act, multisports"):
        compute_ap([make_tube()], [], protocol="voc")
    with pytest.raises(ValueError, match="threshold"):
        compute_ap([make_tube()], [], 50)
    with pytest.raises(ValueError, match="finite"):
        compute_ap([make_tube()], [make_tube(score=np.nan)])
    with pytest.raises(ValueError, match="at least one ground-truth tube"):
        ojla.evaluate({"v": []}, {})


@pytest.mark.parametrize("batch_size", [7, 10_000])
def test_batched_tube_iou_equals_the_definition(monkeypatch, batch_size):
    monkeypatch.setattr("ojla.matching._PAIR_BATCH_SIZE", batch_size)
    rng = np.random.default_rng(0)

    def create_tube():
        corners = rng.uniform(-20, 60, (length := rng.integers(1, 12), 2))
        boxes = np.hstack([corners, corners + rng.uniform(0, 60, (length, 2))])
        return ojla.Tube(0, rng.random(), int(rng.integers(12)), boxes, np.ones(length))

    def compute_expected_iou(a, b):
        frames = range(max(a.start_frame, b.start_frame), min(a.stop_frame, b.stop_frame))
        iou_sum = sum(
            ojla.box_iou(a.boxes[frame - a.start_frame], b.boxes[frame - b.start_frame]).item()
            for frame in frames
        )
        return iou_sum / (len(a.boxes) + len(b.boxes) - len(frames))

    first, second = ([create_tube() for _ in range(15)] for _ in range(2))
    expected = [[compute_expected_iou(a, b) for b in second] for a in first]
    np.testing.assert_allclose(ojla.tube_iou(first, second, "act"), expected, atol=1e-12)
