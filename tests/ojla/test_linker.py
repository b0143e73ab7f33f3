import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import ojla

PAPER = ojla.PRESETS["paper"]
SINGLE_LABEL = ojla.Options(labels="one")
BOX = np.array([10.0, 10, 50, 90])
WALK, WAVE, BOTH, IDLE = (0.95, 0), (0, 0.95), (0.95, 0.95), (0, 0)


def make_detections(*segments, speed=1.0):
    """Return the rows of one person moving right, from (frame count, scores) segments."""
    scores = np.concatenate([np.tile(score, (frame_count, 1)) for frame_count, score in segments])
    frames = np.arange(len(scores))
    return frames, BOX + speed * np.outer(frames, [1, 0, 1, 0]), scores


def drop_rows(rows, start, stop):
    return tuple(np.delete(column, slice(start, stop), 0) for column in rows)


def summarize_tubes(tubes):
    return [(tube.actor_id, tube.label, tube.start_frame, tube.stop_frame) for tube in tubes]


@pytest.mark.parametrize("options", ["default", SINGLE_LABEL])
def test_tubes_are_trimmed_and_split_at_change_points(options):
    rows = make_detections((50, WALK), (60, WAVE), (150, IDLE), (50, WALK), (19, IDLE))
    expected = [(0, 0, 0, 50), (0, 1, 50, 110), (0, 0, 260, 310)]
    assert summarize_tubes(ojla.link(*rows, options=options)) == expected


def test_paper_preset_changes_label_when_window_exceeds_potts_penalty():
    # The new label first leads by more than 1 with five new frames against three old ones.
    tubes = ojla.link(*make_detections((20, WALK), (20, WAVE)), options="paper")
    assert summarize_tubes(tubes) == [(0, 0, 0, 24), (0, 1, 24, 40)]


def test_window_and_potts_penalty_each_suppress_single_frame_outlier():
    rows = make_detections((10, WALK), (1, WAVE), (10, WALK))
    tube_counts = [
        len(ojla.link(*rows, options=replace(PAPER, **overrides)))
        for overrides in ({"potts": 0}, {"window_s": 0}, {"potts": 0, "window_s": 0})
    ]
    assert tube_counts == [1, 1, 3]


def test_track_can_have_multiple_labels():
    rows = make_detections((50, WALK), (50, BOTH), (50, WALK))
    assert summarize_tubes(ojla.link(*rows)) == [(0, 0, 0, 150), (0, 1, 50, 100)]
    assert summarize_tubes(ojla.link(*rows, options=SINGLE_LABEL)) == [(0, 0, 0, 150)]


def test_explicit_no_action_score_trims_tube():
    rows, no_action = make_detections((80, (0.6, 0))), np.repeat([0.1, 1.0], 40)
    options = replace(SINGLE_LABEL, no_action_weight=1)
    assert summarize_tubes(ojla.link(*rows, options=options)) == [(0, 0, 0, 80)]
    assert summarize_tubes(ojla.link(*rows, no_action=no_action, options=options)) == [
        (0, 0, 0, 40)
    ]


def test_short_tube_on_long_track_has_reduced_score():
    options = replace(SINGLE_LABEL, evidence_s=1, window_s=0.8)
    partial_tube, _ = ojla.link(*make_detections((20, WALK), (80, WAVE)), options=options)
    (complete_tube,) = ojla.link(*make_detections((20, WALK)), options=options)
    assert (partial_tube.score, complete_tube.score) == pytest.approx((0.95 * 20 / 25, 0.95))


def test_short_track_has_reduced_score_only_without_no_action_score():
    frames, boxes, scores = make_detections((40, WALK))
    frames, scores = np.r_[frames, 30:40], np.r_[scores, scores[:10]]
    rows = frames, np.r_[boxes, boxes[:10] + 500], scores
    for keywords, expected_score in [
        ({}, 0.95 * 10 / 25),
        ({"no_action": np.zeros(50)}, 0.95),
        ({"cuts": [30]}, 0.95),  # The track spans its whole shot.
    ]:
        assert ojla.link(*rows, **keywords)[-1].score == pytest.approx(expected_score)


def test_low_scores_start_tubes_only_without_no_action_score():
    rows = make_detections((40, (0.02, 0)))
    assert summarize_tubes(ojla.link(*rows)) == [(0, 0, 0, 40)]
    assert ojla.link(*rows, no_action=np.full(40, 0.98)) == []
    assert summarize_tubes(ojla.link(*make_detections((40, WALK), (80, (0.02, 0))))) == [
        (0, 0, 0, 40)
    ]


def test_paper_preset_applies_published_thresholds():
    def link_rows(rows):
        return summarize_tubes(ojla.link(*rows, options="paper", fps=60))

    assert link_rows(make_detections((9, (0.89, 0)))) == []
    assert link_rows(make_detections((3, WALK), speed=10)) == [(0, 0, 0, 3)]
    assert len(link_rows(make_detections((3, WALK), speed=10.5))) == 3
    assert link_rows(drop_rows(make_detections((20, WALK)), 5, 9)) == [(0, 0, 0, 20)]
    assert link_rows(drop_rows(make_detections((20, WALK)), 5, 10)) == [
        (0, 0, 0, 5),
        (1, 0, 10, 20),
    ]


def test_missed_frames_are_interpolated():
    rows = make_detections((40, WALK))
    (tube,) = ojla.link(*drop_rows(rows, 10, 20))
    np.testing.assert_allclose(tube.boxes, rows[1], atol=1e-4)
    assert tube.score == pytest.approx(0.95)


def test_labels_break_ties_between_boxes_with_equal_iou():
    linker, left, right = ojla.Linker("paper"), BOX - [4, 0, 4, 0], BOX + np.array([4, 0, 4, 0])
    linker.update([left, right], [WALK, WAVE])
    for scores in ([WALK, WAVE], [WAVE, WALK]):
        for live_tube in linker.update([BOX, BOX], scores):
            assert scores[live_tube.detection][live_tube.label] > 0


def test_gate_widens_with_iou_residual():
    frames, boxes, scores = make_detections((60, WALK), speed=0)
    boxes[30:, ::2] += 22
    assert len(ojla.link(frames, boxes, scores)) == 2
    boxes[::2, 1::2] += 12
    assert len(ojla.link(frames, boxes, scores)) == 1


def test_precedence_protects_match_of_high_scoring_track():
    def match_high_scoring_track(precedence):
        linker = ojla.Linker(ojla.Options(precedence=precedence, steady_iou=0, start_iou=None))
        for _ in range(20):
            linker.update([BOX], [WALK])
        linker.update([BOX, BOX + np.array([22, 0, 22, 0])], [WALK, (0.2, 0)])
        return linker.update([BOX, BOX - [22, 0, 22, 0]], [WALK, (0.2, 0)])[0].detection

    assert (match_high_scoring_track(0), match_high_scoring_track(1)) == (1, 0)


def test_crossing_tracks_preserve_actor_ids():
    frames, rightward_boxes, scores = make_detections((60, WALK), speed=3)
    tubes = ojla.link(
        np.tile(frames, 2),
        np.concatenate([rightward_boxes, rightward_boxes[::-1]]),
        np.tile(scores, (2, 1)),
    )
    assert [tube.boxes[-1, 0] - tube.boxes[0, 0] for tube in tubes] == [177, -177]


@pytest.mark.parametrize("fps", [5, 25, 60, 240])
def test_default_preset_is_independent_of_frame_rate(fps):
    rows = make_detections((2 * fps, WALK), (4 * fps, IDLE), (3 * fps, WAVE), speed=50 / fps)
    tubes = ojla.link(*drop_rows(rows, 7 * fps, int(7.4 * fps)), fps=fps)
    assert summarize_tubes(tubes) == [(0, 0, 0, 2 * fps), (0, 1, 6 * fps, 9 * fps)]


def test_tubes_end_at_cuts():
    assert summarize_tubes(ojla.link(*make_detections((40, WALK)), cuts=[20])) == [
        (0, 0, 0, 20),
        (1, 0, 20, 40),
    ]


def test_tubes_are_split_at_maximum_duration():
    tubes = ojla.link(*make_detections((140, WALK)), options=ojla.Options(longest_s=2))
    assert summarize_tubes(tubes) == [(0, 0, 0, 50), (0, 0, 50, 100), (0, 0, 100, 140)]


def test_update_returns_live_tubes_and_treats_empty_frame_as_miss():
    linker = ojla.Linker("paper")
    assert linker.update([], []) == []
    assert linker.update([BOX], [(0, 1)]) == [ojla.LiveTube(0, 1, 1, 0, 1.0, *BOX)]
    misses = [linker.update([], []) for _ in range(5)]
    assert misses == [[ojla.LiveTube(0, 1, 1, -1, 1.0, *BOX)]] * 4 + [[]]
    assert summarize_tubes(linker.take()) == [(0, 1, 1, 2)]
    assert linker.finish() == []


def test_live_tubes_are_ordinary_named_tuples_and_leak_no_references():
    linker, boxes = ojla.Linker(), [BOX, BOX + 1000.5]
    first, second, third = linker.update(boxes, [[0.75, 0.5], [0, 0.25]])
    expected = [
        (0, 0, 0, 0, 0.75, *BOX),
        (0, 1, 0, 0, 0.5, *BOX),
        (1, 1, 0, 1, 0.25, *boxes[1]),
    ]
    assert [first, second, third] == expected and hash(third) == hash(expected[2])
    assert type(first) is ojla.LiveTube and list(map(type, first)) == [int] * 4 + [float] * 5
    block_count = sys.getallocatedblocks()
    for _ in range(2000):
        linker.update(boxes, [[0.75, 0.5], [0, 0.25]])
    assert sys.getallocatedblocks() - block_count < 1000


def test_union_of_two_streams_gives_one_tube_per_person():
    frames, boxes, scores = make_detections((40, WALK))
    merged = ojla.union(ojla.Boxes(frames, boxes, scores), ojla.Boxes(frames, boxes + 2, scores))
    assert len(merged.frames) == 80
    assert summarize_tubes(ojla.link(*merged[:3], no_action=merged.no_action)) == [(0, 0, 0, 40)]


def test_link_handles_empty_input_and_large_frame_gaps():
    assert ojla.link([], [], []) == ojla.link(np.empty(0), np.empty((0, 4)), np.empty((0, 3))) == []
    tubes = ojla.link([0, 2 * 10**9], [BOX, BOX], [WALK, WALK], options="paper")
    assert [tube.start_frame for tube in tubes] == [0, 2 * 10**9]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"frames": [3, -1]}, "Row 1: frame -1 "),
        ({"frames": [0.5, 1]}, "Row 0: frame 0.5 "),
        ({"frames": [0, 1, 2]}, "for N = 3 frame numbers"),
        ({"boxes": [BOX, [0, 0, np.nan, 1]]}, "Row 1: .*NaN"),
        ({"boxes": [BOX, [5, 0, 4, 1]]}, "Row 1: .*inverted"),
        ({"scores": [WALK, (np.nan, 0)]}, "Row 1: .*NaN"),
        ({"scores": [(0, 7), WALK]}, "Row 0: score 7 is not between 0 and 1"),
        ({"scores": [0.5, 0.5]}, r"scores \(N, classes\)"),
        ({"no_action": [0, -2]}, "Row 1: score -2"),
        ({"no_action": [0]}, "Expected no_action"),
        ({"fps": 0}, "fps"),
        ({"options": "fast"}, "'default', 'paper'"),
    ],
)
def test_link_describes_invalid_input(overrides, message):
    with pytest.raises(ValueError, match=message):
        ojla.link(**{"frames": [1, 0], "boxes": [BOX, BOX], "scores": [WALK, WALK]} | overrides)


def test_invalid_frame_leaves_linker_unchanged():
    rows, linker = make_detections((30, WALK)), ojla.Linker()
    for box, score in zip(*rows[1:], strict=True):
        with pytest.raises(ValueError, match="NaN"):
            linker.update([box, box], [score, (np.nan, 0)])
        linker.update([box], [score])
    with pytest.raises(ValueError, match="3 scores per box, but earlier frames had 2"):
        linker.update([BOX], [(0, 0, 1)])
    with pytest.raises(ValueError, match="1001 boxes; the maximum is 1000"):
        linker.update([BOX] * 1001, [WALK] * 1001)
    assert linker.finish() == ojla.link(*rows)


@pytest.mark.parametrize(
    "overrides",
    [{"labels": "two"}, {"m_best": 0}, {"m_best": 2.5}, {"potts": np.nan}, {"backdate": "no"}],
)
def test_options_reject_invalid_values(overrides):
    with pytest.raises(ValueError, match=next(iter(overrides))):
        ojla.Options(**overrides)


def test_import_loads_no_heavy_dependency():
    code = "import sys, ojla; print({'torch', 'prefect', 'numba', 'tubeflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True).strip() == "set()"
