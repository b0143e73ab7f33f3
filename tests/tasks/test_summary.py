import pickle
from pathlib import Path

import pytest

from tubeflow.errors import TubeflowError
from tubeflow.tasks.summary import Summary, VideosFailed


def test_known_failures_do_not_raise():
    summary = Summary(Path("store"), known_failures={"a.mp4": "truncated"})
    assert summary.raise_for_failures() is summary


def test_videos_failed_is_picklable_tubeflow_error_with_summary():
    summary = Summary(Path("store"), failures={"a.mp4": "truncated"})
    with pytest.raises(TubeflowError, match="1 video failed") as exception_info:
        summary.raise_for_failures()
    error = pickle.loads(pickle.dumps(exception_info.value))
    assert isinstance(error, VideosFailed)
    assert error.summary == summary
