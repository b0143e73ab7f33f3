"""The Dask and Prefect processes that run a flow."""
