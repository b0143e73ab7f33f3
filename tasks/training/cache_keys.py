"""Versioned keys for the files in a store's training directory."""

from tubeflow.storage.store.cache_keys import compute_cache_key

#: Increment when the tensor names, the target assignment or the checkpoint layout change.
TRAINING_CACHE_VERSION = 1


def compute_training_key(*inputs: object) -> str:
    """Return the cache key of `inputs` and `TRAINING_CACHE_VERSION`."""
    return compute_cache_key(TRAINING_CACHE_VERSION, *inputs)
