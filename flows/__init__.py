"""Prefect flows that distribute videos over a Dask cluster.

The flows are imported on first use, so that a Dask worker never loads Prefect.
"""

import importlib
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("DO_NOT_TRACK", "1")

DEFAULT_STORE = Path("tubeflow-store")
DEFAULT_RETENTION_DAYS = 90
_MODULE_BY_FLOW = {
    "ablate": "ablation",
    "detect": "detection",
    "reprocess": "detection",
    "evaluate": "evaluation",
    "extract": "extraction",
    "train": "training",
}
__all__ = ["ablate", "detect", "evaluate", "extract", "reprocess", "train"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_FLOW:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_FLOW[name]}"), name)
