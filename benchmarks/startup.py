"""Measure `detect` with one new short video, and `detect` and `reprocess` with nothing to do.

python benchmarks/startup.py                        # this installation
python benchmarks/startup.py other/bin/tubeflow     # another one, for comparison
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from reprocessing import COMMAND, write_looped_video


def measure_command(title: str, command: list[str], directory: Path) -> None:
    """Print a command's wall time, and the CPU time of all its processes."""
    environment = os.environ | {"PREFECT_HOME": str(directory / "prefect")}
    environment.pop("PREFECT_API_URL", None)
    start_time = time.perf_counter()
    start_cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL, check=True)
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s
    print(f"{title}: {time.perf_counter() - start_time:.1f} s, {cpu_s:.1f} s of CPU time")


def main() -> None:
    executable = sys.argv[1:] or list(COMMAND)
    detect = [*executable, "detect", "videos", "--model", "jhmdb"]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "videos").mkdir()
        write_looped_video(directory / "videos/a.mp4", 0.4)
        measure_command("detect, with a new Prefect database", detect, directory)
        write_looped_video(directory / "videos/b.mp4", 0.64)
        measure_command("detect, one new video of 16 frames", detect, directory)
        measure_command("detect, nothing to do", detect, directory)
        measure_command("reprocess, writing its report", [*executable, "reprocess"], directory)
        measure_command("reprocess, nothing to do", [*executable, "reprocess"], directory)


if __name__ == "__main__":
    main()
