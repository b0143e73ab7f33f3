"""The result store."""

from tubeflow.storage.store.result_store import Store

__all__ = ["Store"]
