"""Detection on a live source or a file in the current process, without Prefect or Dask."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import torch

from tubeflow.errors import ConfigurationError, StoreError, VideoError
from tubeflow.storage.filesystem import Location
from tubeflow.storage.store import Store
from tubeflow.storage.store.schemas import VideoRecord, VideoResult, escape_invalid_utf8
from tubeflow.storage.video import Frame, LiveStream, Numbering, VideoInfo, probe_video, read_frames
from tubeflow.tasks.config.labels import RequestedLabels
from tubeflow.tasks.config.run_config import RunConfig
from tubeflow.tasks.inference.streaming import ScoredInterval, StreamScorer
from tubeflow.tasks.inference.tube_events import TubeEvent, TubeEventLinker
from tubeflow.tasks.stages.context import StageContext, WorkerContext, load_worker_model

logger = logging.getLogger(__name__)

#: Finished tubes are committed once the first of them has waited for this much media time.
SEGMENT_S = 60.0
#: After this long without a frame, open tubes end and finished ones are committed.
IDLE_TIMEOUT_S = 2.0


class SegmentWriter(ExitStack):
    """A context that commits finished tubes in a thread, as one row of `videos` per segment.

    Args:
        store: A store that is open for writing.
        record: The values that all segments share. `video` is the prefix of their names.
    """

    def __init__(self, store: Store, record: VideoRecord) -> None:
        super().__init__()
        self._store, self._record = store, record
        self._events: list[TubeEvent] = []
        self._segment_count = 0
        self._commit: Future[None] | None = None
        self._executor = self.enter_context(ThreadPoolExecutor(1))
        self.callback(self._wait_for_commit)
        self.callback(self.commit_segment)

    def add_events(self, events: Iterable[TubeEvent], time_s: float) -> None:
        """Buffer the finished tubes of `events`, and commit if a segment is due at `time_s`."""
        self._events += (event for event in events if event.tube)
        if self._events and time_s - self._events[0].time_s >= SEGMENT_S:
            self.commit_segment()
        elif self._commit and self._commit.done():
            self._wait_for_commit()

    def commit_segment(self) -> None:
        """Start the commit of the buffered tubes, after the previous commit has finished."""
        self._wait_for_commit()
        events = sorted(self._events, key=lambda event: event.tube_id)
        if not events:
            return
        tubes = [event.tube for event in events if event.tube]
        record = replace(
            self._record,
            video=f"{self._record.video}/{self._segment_count:06d}",
            frames=max(tube.stop_frame for tube in tubes),
        )
        times_s = np.array([(event.start_s, event.stop_s) for event in events])
        result = VideoResult(record, tubes=tubes, tube_times_s=times_s)
        self._commit = self._executor.submit(self._store.commit_results, [result])
        self._events, self._segment_count = [], self._segment_count + 1

    def _wait_for_commit(self) -> None:
        commit, self._commit = self._commit, None
        if commit:
            commit.result()


class StreamRun:
    """A connected source with a loaded model. `open_stream_run` creates it."""

    def __init__(
        self,
        source: LiveStream | Iterator[Frame],
        info: VideoInfo,
        scorer: StreamScorer,
        linker: TubeEventLinker,
        writer: SegmentWriter | None,
    ) -> None:
        self._stream = source if isinstance(source, LiveStream) else None
        self._file_frames = () if isinstance(source, LiveStream) else source
        self._info = info
        self._scorer, self._linker, self._writer = scorer, linker, writer
        self._is_stop_requested = False
        self._read_error: VideoError | None = None

    def request_stop(self) -> None:
        """Make `process_frames` finish. Any thread or signal handler can call this."""
        self._is_stop_requested = True

    def process_frames(self, on_event: Callable[[TubeEvent], None]) -> None:
        """Report events until the source ends or a stop is requested, and end all open tubes.

        Raises:
            VideoError: The source failed permanently. Open tubes are ended first.
            StoreError, DiskFullError: A commit failed.
        """

        def link_interval(scored: ScoredInterval) -> None:
            events = self._linker.link_interval(scored)
            for event in events:
                on_event(event)
            if self._writer:
                self._writer.add_events(events, scored.last_time_s)

        stream = self._stream
        while not self._is_stop_requested:
            frames = stream.read_frames(IDLE_TIMEOUT_S) if stream else self._file_frames
            self._scorer.score_frames(self._read_until_stop(frames), self._info, link_interval)
            self._linker.reset_actor_ids()
            if self._writer:
                self._writer.commit_segment()
            if not stream or stream.is_finished:
                break
        if stream and stream.dropped_frame_count:
            logger.warning("%s: dropped %d frames in all.", stream.name, stream.dropped_frame_count)
        if self._read_error:
            raise self._read_error

    def _read_until_stop(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Yield frames. An error is deferred, so that the later stages flush their buffers."""
        try:
            for frame in frames:
                if self._is_stop_requested:
                    return
                yield frame
        except VideoError as error:
            self._read_error, self._is_stop_requested = error, True


@contextmanager
def open_stream_run(
    source: str,
    *,
    store: Location | None = None,
    name: str = "stream",
    model: str | None = None,
    labels: Sequence[str] | str | None = None,
    settings: Sequence[str] = (),
    max_lag_s: float = 1.0,
) -> Iterator[StreamRun]:
    """Lock the store, load the model and connect to the source, for the block.

    Args:
        source: A source of `LiveStream`, or a local video, of which no frame is dropped.
        store: The store for finished tubes, or None.
        name: The first part of the segments' names in the store.
        model: A shipped model's name or a model directory. By default the store's.
        labels: Free-text action labels. By default the store's; if empty, the model's.
        settings: KEY=VALUE overrides, which are saved in the store.
        max_lag_s: See `LiveStream`.

    Raises:
        TubeflowError: An argument is invalid, or the store, model or source is unusable.
    """
    if not name:
        raise ConfigurationError("--name must not be empty.")
    # A URL may hold a password, and the methods of Path can raise errors that quote it.
    is_file = os.path.isfile(source) or os.path.isdir(source)  # noqa: PTH112, PTH113
    stream = None if is_file else LiveStream(source, max_lag_s=max_lag_s)
    with ExitStack() as stack:
        config = _load_config(
            Store.open_existing(store) if store else None, model, labels, settings
        )
        file_info = probe_video(Path(source)) if is_file else None
        writable_store = stack.enter_context(Store.open_for_writing(store)) if store else None
        if writable_store:  # Another run may have changed the store before the lock was taken.
            config = _load_config(writable_store, model, labels, settings)
        worker = WorkerContext(torch.get_num_threads(), has_gpu=True)
        components = load_worker_model(StageContext(config), worker)
        scorer = StreamScorer(components, config.settings, config.labels)
        if stream:
            scorer.warm_up()
            info = stack.enter_context(stream).info
        else:
            assert file_info
            info = file_info
        writer = None
        if writable_store:
            config.save_settings(writable_store)
            record = _create_record(name, config, info)
            writer = stack.enter_context(SegmentWriter(writable_store, record))
            logger.info("Finished tubes go to %s, under %s/.", writable_store.root, record.video)
        frames = stream or read_frames(Path(source), Numbering(), config.settings.decoder)
        linker = TubeEventLinker(config.labels.all_labels, info.fps, config.settings.link)
        yield StreamRun(frames, info, scorer, linker, writer)


def _load_config(
    store: Store | None,
    model: str | None,
    labels: Sequence[str] | str | None,
    settings: Sequence[str],
) -> RunConfig:
    requested_labels = RequestedLabels.parse_labels(labels)
    try:
        return RunConfig.load_for_store(
            store, model, list(settings), replace=False, requested_labels=requested_labels
        )
    except StoreError as error:
        # A stream cannot be recomputed, so the command has no --replace.
        reason = str(error).partition(" Add --replace")[0]
        raise StoreError(f"{reason} Use another --store.") from error


def _create_record(name: str, config: RunConfig, info: VideoInfo) -> VideoRecord:
    start_time = f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"[:-3]
    return VideoRecord(
        f"{escape_invalid_utf8(name)}/{start_time}Z", fps=info.fps, width=info.width,
        height=info.height, model=config.card.name, model_digest=config.card.digest,
        labels=config.labels.all_labels,
    )  # fmt: skip
