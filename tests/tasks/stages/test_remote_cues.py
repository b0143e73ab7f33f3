import numpy as np

from tubeflow.storage.store import Store
from tubeflow.storage.store.cue_files import CueWriter, get_cue_path, is_cue_cached
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.reporting.overlays import open_cached_cues
from tubeflow.tasks.stages import extraction
from tubeflow.tasks.stages.context import StageContext, VideoJob, WorkerContext


def test_extracted_cues_are_uploaded_once_and_found_by_render(s3_server, bucket, monkeypatch):
    def write_cues(source, model, settings, directory, *, fingerprint, **options):
        paths = [get_cue_path(directory, fingerprint, kind, "key") for kind in ("flow", "parts")]
        for path in paths:
            if not is_cue_cached(path):
                with CueWriter(path) as writer:
                    writer.append(np.ones((2, 4, 4), np.uint8))
        return paths

    monkeypatch.setattr("tubeflow.tasks.preprocessing.cue_extractor.extract_cues", write_cues)
    monkeypatch.setattr(extraction, "load_worker_model", lambda *_: None)
    record, root = VideoRecord("a.mp4", fingerprint="abcd"), bucket / "store"
    context = StageContext(RunConfig.load_for_model("jhmdb", []), store_root=root)
    job, worker = VideoJob(record.source, record), WorkerContext(1, has_gpu=False)
    with Store.open_for_writing(root) as store:
        urls = extraction.cache_cues(context, None, job, worker)
    assert urls["flow"] == f"{root}/cues/ab/abcd-flow-key.h5"
    s3_server.requests.clear()
    assert extraction.cache_cues(context, None, job, worker) == urls
    assert "PUT" not in dict(s3_server.requests)
    with open_cached_cues(store, record) as readers:
        assert {kind: len(reader) for kind, reader in readers.items()} == {"flow": 2, "parts": 2}
