"""The model, labels and settings of a run, and the cache keys that decide what it recomputes."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from tubeflow.errors import ConfigurationError, StoreError
from tubeflow.networks.loading.architectures import Architecture, get_architecture
from tubeflow.networks.loading.model_card import ModelCard, read_card
from tubeflow.storage.store import Store
from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.storage.store.schemas import VideoRecord
from tubeflow.storage.store.video_discovery import locate_videos
from tubeflow.storage.video import Numbering, Source
from tubeflow.tasks.config.key_history import (
    KeyHistory,
    RequestKeys,
    get_stored_labels,
    read_key_history,
)
from tubeflow.tasks.config.labels import Labels, RequestedLabels
from tubeflow.tasks.config.settings import Settings, merge_overrides

#: The model of `detect` for a new store, and of `detect_video`.
DEFAULT_MODEL = "everyday"
#: The model that `train`, `ablate`, `extract` and `evaluate --text-only` start from.
BASE_MODEL = "jhmdb"
#: The stored `model` of videos linked from imported detections. Their `path` is the imported file.
IMPORTED_MODEL_NAME = "another detector"
#: The values of `testing.crops` that stored keys of a model without crop averaging may hash.
#: New keys hash the first; version 0.2.0 hashed the setting, although it had no effect.
_EQUIVALENT_CROP_COUNTS = (10, 1)
#: Average precision needs the tubes of low score that a calibrated model's card suppresses.
_LOW_SCORE_OVERRIDE = "link.label_threshold=0.03"

type StaleStage = Literal["none", "link", "score", "detect", "known_failure"]


@dataclass(frozen=True)
class RunConfig:
    """A model with its settings.

    Attributes:
        model: A shipped model's name or an absolute path.
        default_overrides: Settings between the card's and the user's, which are not saved.
        key_history: The store's earlier keys, whose rows stay valid after an upgrade.
        replaces_outdated: Whether rows of an earlier version, or without tracks, are stale.
    """

    model: str
    card: ModelCard
    settings: Settings
    setting_overrides: tuple[str, ...] = ()
    requested_labels: RequestedLabels = field(default_factory=RequestedLabels)
    default_overrides: tuple[str, ...] = ()
    key_history: KeyHistory = field(default_factory=dict)
    replaces_outdated: bool = False

    @classmethod
    def load_for_model(
        cls,
        model: str | Path | None,
        setting_overrides: list[str],
        requested_labels: RequestedLabels | None = None,
    ) -> Self:
        """Read a model's card, and apply overrides to the settings in it.

        Args:
            model: A shipped model's name or a model directory. None selects `DEFAULT_MODEL`.
            setting_overrides: KEY=VALUE strings.
            requested_labels: None selects the model's trained labels.

        Raises:
            ModelError: The model is missing, damaged or of another format.
            ConfigurationError: A setting is invalid, or the model cannot score a label.
        """
        model = str(model or DEFAULT_MODEL)
        card = read_card(model)
        if card.directory.resolve() == Path(model).expanduser().resolve():
            model = str(card.directory.resolve())
        overrides = tuple(merge_overrides(setting_overrides))
        settings = Settings.parse_overrides([*card.settings, *overrides])
        config = cls(model, card, settings, overrides, requested_labels or RequestedLabels())
        if config.labels.text_labels and "text_labels" not in config.architecture.capabilities:
            raise ConfigurationError(
                f"The model {card.name} (network.net={card.network.net}) cannot score labels from "
                f"text, such as {config.labels.text_labels[0]!r}. Use its trained labels, or a "
                "model of the default preset."
            )
        return config

    @classmethod
    def load_for_training(cls, setting_overrides: list[str]) -> Self:
        """Load the base model, for its segmenter, without the settings in its card."""
        config = cls.load_for_model(BASE_MODEL, setting_overrides)
        return replace(config, settings=Settings.parse_overrides(setting_overrides))

    @classmethod
    def load_for_store(
        cls,
        store: Store | None,
        model: str | None,
        setting_overrides: list[str],
        *,
        replace: bool,
        requested_labels: RequestedLabels | None = None,
    ) -> Self:
        """Load the configuration that a store has saved, and apply the given changes.

        Args:
            store: None for a store that does not exist yet.
            model: None selects the store's model.
            setting_overrides: KEY=VALUE strings, applied after the store's.
            replace: Allow a model or labels other than those of the stored results, and
                recompute the rows of an earlier version.
            requested_labels: None selects the store's labels.

        Raises:
            StoreError: The model or the labels differ, and `replace` is false.
            ModelError, ConfigurationError: As for `load_for_model`.
        """
        stored = store.settings if store else {}
        config = cls._merge_saved_settings(stored, model, setting_overrides, requested_labels)
        if store and not replace and any(record.labels for record in store.records.values()):
            config._validate_stored_results(store)
        return dataclasses.replace(config, replaces_outdated=replace)

    @classmethod
    def load_saved(cls, store: Store) -> Self:
        """Load the configuration that a store has saved, even if its model has changed since.

        Raises:
            ModelError, ConfigurationError: As for `load_for_model`.
        """
        return cls._merge_saved_settings(store.settings, None, [], None)

    @classmethod
    def _merge_saved_settings(
        cls,
        stored: Mapping[str, Any],
        model: str | None,
        setting_overrides: list[str],
        requested_labels: RequestedLabels | None,
    ) -> Self:
        stored_model = stored.get("model")
        model = model or stored_model
        # A data set's classes apply only to the model that was evaluated on that data set.
        keeps_labels = stored.get("text_only") or model == stored_model
        if model and not requested_labels and stored.get("named") and keeps_labels:
            labels = get_stored_labels(stored)
            trained_labels = read_card(model).labels if labels.trained_labels else ()
            names = trained_labels + labels.text_labels
            requested_labels = RequestedLabels(names, stored["text_only"])
        overrides = [*stored.get("set", ()), *setting_overrides]
        config = cls.load_for_model(model, overrides, requested_labels)
        if not stored_model:
            return config
        identity = _identify_model(stored_model, stored["model_digest"], config.card.settings)
        return replace(config, key_history=read_key_history(stored, identity))

    def _validate_stored_results(self, store: Store) -> None:
        """Raise StoreError if the user has changed the model or the labels of the results."""
        stored = store.settings
        is_same_name = stored.get("model") == self.model
        is_upgrade = is_same_name and not Path(self.model).is_absolute() and self.key_history
        if stored.get("model_digest") not in (None, self.card.digest) and not is_upgrade:
            prefix = "an earlier version of" if is_same_name else "the model"
            origin = f"{prefix} {stored['model']}" if stored["model"] else IMPORTED_MODEL_NAME
            conflict = f"of {origin}"
        elif stored.get("model") and get_stored_labels(stored).request != self.labels.request:
            conflict = "for other labels" if stored.get("named") else "for the model's own labels"
        else:
            return
        raise StoreError(
            f"The store {store.root} holds results {conflict}. "
            "Add --replace to recompute them, or use another --store."
        )

    def include_low_scores(self) -> Self:
        """Return the configuration for an evaluation, whose tubes include those of low score."""
        if "calibrated_scores" not in self.architecture.capabilities:
            return self
        overrides = [*self.card.settings, _LOW_SCORE_OVERRIDE, *self.setting_overrides]
        settings = Settings.parse_overrides(overrides)
        return replace(self, settings=settings, default_overrides=(_LOW_SCORE_OVERRIDE,))

    @property
    def architecture(self) -> Architecture:
        """The architecture of the model in `card`, which `settings.network` does not affect."""
        return get_architecture(self.card.network)

    @cached_property
    def labels(self) -> Labels:
        """The labels that the run scores."""
        return self.requested_labels.resolve_labels(self.card.labels)

    @cached_property
    def tubes_key(self) -> str:
        """The cache key of the link stage."""
        return compute_cache_key(self.settings.link)

    def save_settings(self, store: Store) -> None:
        """Save this configuration in a writable store, as the default of later runs."""
        store.update_settings(
            model=self.model,
            model_digest=self.card.digest,
            labels=self.labels.all_labels,
            named=self.labels.text_labels,
            text_only=self.requested_labels.text_only,
            set=self.setting_overrides,
            values=self.settings.model_dump(mode="json", exclude={"network", "training", "parts"}),
            key_history=self._updated_history,
        )

    def compute_tracks_key(
        self, record: VideoRecord, key_limit: int | None = None, boxes_digest: str = ""
    ) -> str:
        """Compute the key of a video's tracks and embeddings: FEATURES-VIDEO[-BOXES].

        Args:
            record: The video's record, with its fingerprint and numbering.
            key_limit: The frame limit that truncated the video, if one did.
            boxes_digest: The digest of the video's imported person boxes, if it has any.
        """
        video_key = compute_cache_key(record.fingerprint, record.numbering, key_limit)
        return "-".join(filter(None, (self._feature_key, video_key, boxes_digest)))

    def compute_detections_key(self, record: VideoRecord) -> str:
        """Compute the key of new detections, given the record with their `tracks_key`."""
        boxes_digest = get_boxes_digest(record)
        is_truncated = record.tracks_key == self.compute_tracks_key(
            record, record.frames, boxes_digest
        )
        key_limit = record.frames if is_truncated else None
        return _compute_detections_key(record, self._scoring_keys[0], key_limit, boxes_digest)

    def compute_failure_key(self, record: VideoRecord) -> str:
        """Compute the key under which a decoding failure is not retried."""
        return compute_cache_key(record.fingerprint, self.settings.decoder)

    def has_current_tracks(self, record: VideoRecord) -> bool:
        """Return whether the record's stored embeddings are those of this model and settings."""
        return record.tracks_key.startswith(self._feature_key)

    def find_reusable_rows(
        self,
        record: VideoRecord,
        frame_limit: int | None,
        records_by_key: Mapping[str, VideoRecord],
        boxes_digest: str = "",
    ) -> tuple[Literal["link", "score"], VideoRecord] | None:
        """Find stored rows from which a video's results follow without decoding it.

        Args:
            record: The video's record, with its current fingerprint and numbering.
            frame_limit: The frame count of the source's `Numbering`.
            records_by_key: The result of `index_records_by_key`.
            boxes_digest: The digest of the video's imported person boxes, if it has any.

        Returns:
            "link" and a record with valid detections, or else "score" and a record with valid
            tracks, or None. The record is truncated at `frame_limit`, or complete within it.
        """

        def find_record(key: str) -> VideoRecord | None:
            match = records_by_key.get(key)
            return match if match and (frame_limit or match.frames) >= match.frames else None

        key_limits = dict.fromkeys((None, frame_limit))
        for scoring_key, key_limit in product(self._valid_scoring_keys, key_limits):
            key = _compute_detections_key(record, scoring_key, key_limit, boxes_digest)
            match = find_record(key)
            if match and (not self.replaces_outdated or self.has_current_tracks(match)):
                return "link", match
        for key_limit in key_limits:
            if match := find_record(self.compute_tracks_key(record, key_limit, boxes_digest)):
                return "score", match
        return None

    def get_first_stale_stage(
        self, record: VideoRecord, frame_limit: int | None, boxes_digest: str = ""
    ) -> StaleStage:
        """Return the first stage to rerun for a video. The arguments are as above."""
        if record.failure_key and record.failure_key == self.compute_failure_key(record):
            return "known_failure"
        records_by_key = index_records_by_key([record])
        match = self.find_reusable_rows(record, frame_limit, records_by_key, boxes_digest)
        if match and match[0] == "link" and record.tubes_key in self._valid_tubes_keys:
            return "none"
        return match[0] if match else "detect"

    def is_outdated(self, record: VideoRecord) -> bool:
        """Return whether `--replace` would recompute rows that are otherwise up to date."""
        arguments = record, record.frames, get_boxes_digest(record)
        return self._replacing_config.get_first_stale_stage(*arguments) != "none"

    def find_model_digest(self, record: VideoRecord) -> str:
        """Return the digest of the model that scored a row of store format 1, or ""."""
        digests = {
            _compute_detections_key(record, scoring_key, key_limit, ""): digest
            for stage_keys in self._updated_history.values()
            for scoring_key, digest in stage_keys.items()
            for key_limit in (None, record.frames)
        }
        return digests.get(record.detections_key, "")

    @cached_property
    def _crop_counts(self) -> tuple[int, ...]:
        uses_crops = "crop_averaging" in self.architecture.capabilities
        return (self.settings.testing.crops,) if uses_crops else _EQUIVALENT_CROP_COUNTS

    @cached_property
    def _feature_key(self) -> str:
        flow, people = self.settings.flow, self.settings.people
        return compute_cache_key(self.card.feature_digest, flow, people, self._crop_counts[0])

    @cached_property
    def _scoring_keys(self) -> list[str]:
        """The equivalent keys of this version, beginning with the one that is written."""
        inputs = self.card.digest, self.labels, self.settings.flow, self.settings.people
        return [compute_cache_key(*inputs, count) for count in self._crop_counts]

    @cached_property
    def _request_keys(self) -> RequestKeys:
        identity = _identify_model(self.model, self.card.digest, self.card.settings)
        overrides = self.default_overrides + self.setting_overrides
        return RequestKeys.from_request(identity, self.labels, overrides)

    @cached_property
    def _updated_history(self) -> KeyHistory:
        return self._request_keys.add_to_history(
            self.key_history, self.card.digest, self._scoring_keys[0], self.tubes_key
        )

    @cached_property
    def _valid_scoring_keys(self) -> list[str]:
        earlier_keys = self._list_earlier_keys(self._request_keys.scoring)
        return list(dict.fromkeys([*self._scoring_keys, *earlier_keys]))

    @cached_property
    def _valid_tubes_keys(self) -> set[str]:
        return {self.tubes_key, *self._list_earlier_keys(self._request_keys.linking)}

    @cached_property
    def _replacing_config(self) -> Self:
        return replace(self, replaces_outdated=True)

    def _list_earlier_keys(self, request_key: str) -> list[str]:
        return [] if self.replaces_outdated else list(self.key_history.get(request_key, ()))


def _identify_model(model: str, digest: str, card_settings: tuple[str, ...]) -> object:
    """Return a shipped model's name, or the contents of a model directory."""
    return (digest, card_settings) if Path(model).is_absolute() else model


def _compute_detections_key(
    record: VideoRecord, scoring_key: str, key_limit: int | None, boxes_digest: str
) -> str:
    optional_inputs = filter(None, (key_limit, boxes_digest))
    return compute_cache_key(record.fingerprint, record.numbering, scoring_key, *optional_inputs)


def get_boxes_digest(record: VideoRecord) -> str:
    """Return the digest of the imported person boxes behind a record's tracks, or ""."""
    return "".join(record.tracks_key.split("-")[2:])


def index_records_by_key(records: Iterable[VideoRecord]) -> dict[str, VideoRecord]:
    """Map each `detections_key` and `tracks_key` to a record, preferably one that has tracks."""
    records = sorted(records, key=lambda record: bool(record.tracks_key))
    return {key: record for record in records for key in (record.detections_key, record.tracks_key)}


def apply_stored_numbering(source: Source, record: VideoRecord | None) -> Source:
    """Return the source with the frame numbering of the data set that `record` came from."""
    if record and record.numbering != source.numbering.method:
        return replace(source, numbering=Numbering(record.numbering, record.frames or None))
    return source


def mark_succeeded(record: VideoRecord) -> VideoRecord:
    """Return the record with the status `done`, and without an earlier attempt's error."""
    return replace(record, status="done", error=None, failure_key="")


def validate_video_names(store: Store, records: Iterable[VideoRecord]) -> None:
    """Check that a data set's video names do not collide with other videos in the store.

    Raises:
        StoreError: A name has stored results for another file, which still exists.
    """
    for record in records:
        stored = store.records.get(record.video, record)
        is_other_file = stored.path != record.path and stored.fingerprint != record.fingerprint
        if is_other_file and stored.labels and locate_videos([stored])[stored.video]:
            raise StoreError(
                f"In the store {store.root}, {record.video} is another video: {stored.path}. "
                "Use another --store, or add --replace."
            )
