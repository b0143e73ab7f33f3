"""The errors that a user can correct. Any other exception is a bug, and keeps its traceback."""


class TubeflowError(ValueError):
    """The base class. The command line prints its message without a traceback."""


class ConfigurationError(TubeflowError):
    """A setting, option or argument is invalid."""


class DatasetError(TubeflowError):
    """A data set, annotation file or detection file is missing or malformed."""


class VideoError(TubeflowError):
    """A video cannot be decoded."""


class ModelError(TubeflowError):
    """A model or one of its backbones cannot be loaded or trained."""


class StoreError(TubeflowError):
    """The store cannot be used, and has not been changed."""


class DiskFullError(TubeflowError):
    """A file system has no space left for the output."""


class ClusterError(TubeflowError):
    """The Dask cluster or the Prefect server cannot start or cannot be reached."""
