"""Run the examples in docs/ unmodified."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from tubeflow.storage.datasets.registry import load_dataset
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import Detections, VideoResult
from tubeflow.storage.store.video_discovery import VIDEO_SUFFIXES

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"


def read_code_blocks(page, language):
    return "\n".join(
        re.findall(f"```{language}\n(.*?)```", (DOCS_DIRECTORY / page).read_text(), re.DOTALL)
    )


def test_store_queries_and_contact_sheet_example_run(store, tmp_path, monkeypatch):
    record = store.records["-a/clip.mp4"]
    tubes = store.read_tubes([record])[record.video]
    record = replace(record, labels=("golf", "run", "sit"))
    detections = Detections([3, 4], np.ones((2, 4)), [[0.9, 0.1, 0], [0.8, 0.2, 0]])
    with Store.open_for_writing(store.root) as writer:
        writer.commit_results([VideoResult(record, detections, tubes)])
    store.root.rename(tmp_path / "tubeflow-store")
    monkeypatch.chdir(tmp_path)

    namespace = {}
    exec(
        read_code_blocks("store.md", "python") + read_code_blocks("reports.md", "python"), namespace
    )
    assert namespace["golf"].video.tolist() == ["-a/clip.mp4"]
    assert namespace["seconds"].loc["-a/clip.mp4"].round(2)[["golf", "run"]].tolist() == [0.48, 0.4]
    assert len(namespace["pairs"]) == 2
    assert namespace["boxes"].frame.tolist() == list(range(3, 15))
    assert namespace["scores"].idxmax(axis=1).to_dict() == {3: "golf", 4: "golf"}
    assert namespace["failed"].index.tolist() == ["broken.mp4"]
    assert namespace["flow"][0, 0, 0].tolist() == [4, 0]
    assert len(list(tmp_path.glob("sheet-*.jpg"))) == 2


def test_documented_tube_table_loads_and_suffix_list_is_current(tmp_path):
    (tmp_path / "tubes.csv").write_text(read_code_blocks("datasets.md", "csv"))
    (tube,) = load_dataset(tmp_path / "tubes.csv", tmp_path).train[0].tubes
    assert (tube.start_frame, tube.stop_frame) == (12, 14)
    suffix_list = " ".join(sorted(suffix[1:] for suffix in VIDEO_SUFFIXES))
    assert suffix_list in (DOCS_DIRECTORY / "datasets.md").read_text()
