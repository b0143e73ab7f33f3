from pathlib import Path

from tubeflow.networks.options import NetworkOptions
from tubeflow.tasks.preprocessing.frame_stacks import FrameStack
from tubeflow.tasks.training.full_frame_trainer import list_training_windows


def test_training_windows_overlap_an_action():
    frame_stack = FrameStack(Path("frames"), 64, 1, [(3, 20, 40)])
    rows = list_training_windows([frame_stack], NetworkOptions(net="c3d"), "consecutive")
    assert rows.tolist() == [[0, 16, 3], [0, 24, 3], [0, 32, 3]]
