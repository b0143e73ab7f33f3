"""The fork server's imports. None may initialize CUDA, which is unusable after a fork."""

from tubeflow.flows.runtime.prefect_server import pause_garbage_collection

with pause_garbage_collection():
    import tubeflow.flows.runtime.dask_worker
    import tubeflow.flows.runtime.local_cluster  # noqa: F401
    from tubeflow.tasks.stages.detection import import_pipeline

    import_pipeline()
