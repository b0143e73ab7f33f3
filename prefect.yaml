# `tubeflow serve` applies these; so does `prefect deploy --all`. Relative paths start at the directory
# in which the worker was started. Change a parameter for one run with -p, such as -p data=/mnt/ucf101.
name: tubeflow

# The flows are imported from the installed package, so there is no code to fetch.
pull: []

definitions:
  pool: &pool
    name: tubeflow
    job_variables:
      working_dir: .
      command: python -P -m prefect.engine
      env:
        PREFECT_LOGGING_LOG_PRINTS: "true"
        DO_NOT_TRACK: "1"

deployments:
  - name: ucf101
    description: Score the shipped model on UCF101-24. For one from train/ucf101, add -p model=DIR.
    entrypoint: tubeflow.flows.evaluation.evaluate
    parameters: {dataset: ucf101, data: data/ucf101, store: stores/ucf101}
    concurrency_limit: 1
    work_pool: *pool

  - name: jhmdb
    description: Score the shipped model on J-HMDB.
    entrypoint: tubeflow.flows.evaluation.evaluate
    parameters: {dataset: jhmdb, data: data/jhmdb, store: stores/jhmdb}
    concurrency_limit: 1
    work_pool: *pool

  - name: ucf101
    description: Train a model on UCF101-24.
    entrypoint: tubeflow.flows.training.train
    parameters: {dataset: ucf101, data: data/ucf101, store: stores/ucf101, out: models/ucf101}
    concurrency_limit: 1
    work_pool: *pool

  - name: videos
    description: Find the action tubes of a directory of videos.
    entrypoint: tubeflow.flows.detection.detect
    parameters: {paths: videos, store: tubeflow-store}
    concurrency_limit: 1
    work_pool: *pool

  - name: nightly
    description: Bring a store up to date. A run is skipped while the previous one is running.
    entrypoint: tubeflow.flows.detection.reprocess
    parameters: {store: tubeflow-store}
    schedules:
      - {slug: nightly, cron: 0 2 * * *, timezone: UTC}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    work_pool: *pool
