"""The flows that keep a store of tubes up to date with directories of videos."""

from tubeflow.flows import store_update
from tubeflow.flows.runtime.flow_definition import define_flow

detect = define_flow(store_update.detect)
reprocess = define_flow(store_update.reprocess)
