import numpy as np
import pandas as pd
import pytest

from tubeflow.tasks.inference.file_linking import link_file


def test_relinking_a_store_keeps_its_frame_rate(tmp_path):
    rows = "".join(f"{frame},60,10,100,110,wave,0.9\n" for frame in range(50))
    (tmp_path / "clip.csv").write_text(f"frame,x1,y1,x2,y2,label,score\n{rows}")
    link_file(tmp_path / "clip.csv", tmp_path / "first", None, 50, [], False)
    store = link_file(tmp_path / "first/detections", tmp_path / "second", None, None, [], False)
    assert store.records["clip"].fps == 50
    assert pd.read_parquet(tmp_path / "second/tubes").stop_s.tolist() == [1]


@pytest.mark.parametrize("overrides", [[], ["link.labels=one"], ["link=paper"]])
def test_sparse_scores_give_the_same_tables_as_dense_scores(tmp_path, monkeypatch, overrides):
    rng, row_count = np.random.default_rng(0), 900
    frames, people = rng.integers(120, size=row_count), rng.integers(3, size=row_count)
    boxes = 50 * people[:, None] + (0, 0, 40, 90) + rng.normal(0, 2, (row_count, 4))
    pd.DataFrame(boxes, columns=["x1", "y1", "x2", "y2"]).assign(
        video=rng.choice(["a", "b"], row_count), frame=frames + 500 * (frames > 90),
        label=2 * (people + frames // 40 + rng.integers(2, size=row_count)) + 3,
        score=rng.random(row_count),
    ).to_csv(tmp_path / "boxes.csv")  # fmt: skip
    (tmp_path / "other.csv").write_text("frame,x1,y1,x2,y2,label,score\n0,0,0,9,9,3,0.5\n")
    labels = [f"action {index}" for index in range(30)]

    def link_files(store_name):
        for name in ("other.csv", "boxes.csv", "boxes.csv"):
            store = link_file(tmp_path / name, tmp_path / store_name, labels, 25, overrides, False)
        return [store.read_table(name) for name in ("detections", "tubes", "boxes")]

    expected = link_files("dense")
    for module in ("foreign", "store.sparse_scores"):
        monkeypatch.setattr(f"tubeflow.storage.{module}.SCORE_BATCH_SIZE", 1000)
    assert link_files("sparse") == expected
    assert len(expected[1]) > 5
