"""Imported person boxes reach the table `tracks` unchanged, and every one of them is scored."""

import numpy as np
import pandas as pd
import pytest

import tubeflow
from tubeflow.networks.detection.person_detectors import PyramidNetworks
from tubeflow.storage.formats.person_boxes import PersonBoxes
from tubeflow.storage.store.schemas import CORNERS
from tubeflow.tasks.tracking.imported_tracks import assign_actor_ids, interpolate_gaps


def build_walkers(frames):
    """Three people on parallel paths, with their true IDs."""
    actor_ids, frames = np.tile(np.arange(3, dtype=np.int32), len(frames)), np.repeat(frames, 3)
    boxes = np.outer(frames, (1, 0, 1, 0)) + np.outer(actor_ids, (0, 60, 0, 60)) + (0, 0, 80, 100)
    scores = np.full(len(frames), 0.8, np.float32)
    return PersonBoxes(frames.astype(np.int32), boxes.astype(np.float32), scores, actor_ids)


@pytest.mark.parametrize("frames", [range(100), range(0, 200, 25), [0, 1, 2, 20, 21], [7], []])
def test_association_recovers_ids_at_any_detection_rate(frames):
    people = build_walkers(np.array(frames, int))
    np.testing.assert_array_equal(assign_actor_ids(people, 25), people.actor_ids)


def test_association_gives_every_box_an_id_that_is_unique_in_its_frame():
    random = np.random.default_rng(0)
    frames = np.sort(random.choice([*range(40), 10**9], 600)).astype(np.int32)
    corners = random.integers(0, 4, (600, 2)) * 20
    boxes = np.hstack([corners, corners + 50]).astype(np.float32)
    actor_ids = assign_actor_ids(PersonBoxes(frames, boxes, np.ones(600, np.float32)), 25)
    assert actor_ids.min() >= 0
    assert len(set(zip(frames, actor_ids, strict=True))) == 600
    assert set(actor_ids[frames < 40]).isdisjoint(actor_ids[frames >= 40])


def test_only_short_gaps_are_interpolated():
    people = interpolate_gaps(build_walkers(np.array([0, 10, 100, 101])), 25)
    expected = build_walkers(np.array([*range(11), 100, 101]))
    np.testing.assert_array_equal(people.frames, expected.frames)
    np.testing.assert_array_equal(people.actor_ids, expected.actor_ids)
    np.testing.assert_allclose(people.boxes, expected.boxes, atol=1e-4)


@pytest.mark.parametrize("model", ["jhmdb", None])
def test_detect_video_scores_exactly_the_imported_tracks(tmp_path, make_video, monkeypatch, model):
    monkeypatch.delattr(PyramidNetworks, "detect_people")
    monkeypatch.delattr(PyramidNetworks, "detect_actors")
    random = np.random.default_rng(0)
    rows = [(70, frame, *random.normal((0, 10, 50, 90), 3)) for frame in range(1, 26)]
    rows += [(3, 7, 100, 20, 100.5, 21), (9, 11, 300, 0, 320, 50), (9, 500, 0, 0, 20, 50)]
    imported = pd.DataFrame(rows, columns=["actor_id", "frame", *CORNERS])
    imported.assign(video="camera/clip").drop(index=[4, 5]).to_csv(tmp_path / "t.csv", index=False)
    video_path = make_video(tmp_path / "camera/clip.mp4", 26, rate=60)

    result = tubeflow.detect_video(video_path, model, person_boxes=tmp_path / "t.csv")
    expected = imported[:26].sort_values(["actor_id", "frame"]).to_numpy(np.float32)
    tracks = result.tracks[imported.columns].to_numpy(np.float32)
    np.testing.assert_array_equal(np.delete(tracks, [5, 6], 0), np.delete(expected, [5, 6], 0))
    np.testing.assert_allclose(tracks[5], (2 * tracks[4] + tracks[7]) / 3, atol=1e-4)
    np.testing.assert_allclose(result.tracks.start_s, result.tracks.frame / 60, atol=1e-3)
    assert set(result.embeddings.actor_id) == {3, 70}
    assert len(result.detections) == 26
    assert np.isfinite(np.stack(result.detections.scores)).all()
    assert "1 after the last frame (25), 1 with no area" in result.warning
