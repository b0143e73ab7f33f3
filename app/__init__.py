"""Find who does what, where and when in collections of video."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tubeflow.api import VideoTubes, detect_video
    from tubeflow.tasks.retrieval.similarity_search import search_tracks

__all__ = ["VideoTubes", "detect_video", "search_tracks"]


def __getattr__(name: str) -> Any:
    """Import the API on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "tasks.retrieval.similarity_search" if name == "search_tracks" else "api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
