"""The cache keys that a store's results were computed under, so that an upgrade keeps its rows.

A stage key hashes the effective inputs of a stage, which change with a shipped model or a default.
A request key hashes only what the user chose. Stored rows remain valid while their stage key is
listed under the current request key.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from tubeflow.storage.store.cache_keys import compute_cache_key
from tubeflow.tasks.config.labels import Labels

#: {request key: {stage key: model digest}}
type KeyHistory = Mapping[str, Mapping[str, str]]

_SCORING_SETTINGS = ("flow", "people", "testing.crops")


@dataclass(frozen=True)
class RequestKeys:
    """The request keys of a video's detections and of its tubes."""

    scoring: str
    linking: str

    @classmethod
    def from_request(cls, model: object, labels: Labels, setting_overrides: Iterable[str]) -> Self:
        """Hash a request.

        Args:
            model: A JSON value that identifies the model, and that an upgrade does not change.
            labels: The run's labels.
            setting_overrides: The merged KEY=VALUE strings, without those of the model's card.
        """
        overrides = sorted(setting_overrides)
        scoring = [text for text in overrides if text.startswith(_SCORING_SETTINGS)]
        linking = [text for text in overrides if text.startswith("link")]
        return cls(
            compute_cache_key(model, labels.request, scoring), compute_cache_key(model, linking)
        )

    def add_to_history(
        self, history: KeyHistory, model_digest: str, scoring_key: str, tubes_key: str
    ) -> KeyHistory:
        """Return `history` with the stage keys that this request has resolved to."""
        return {
            **history,
            self.scoring: {**history.get(self.scoring, {}), scoring_key: model_digest},
            self.linking: {**history.get(self.linking, {}), tubes_key: model_digest},
        }


def read_key_history(stored_settings: Mapping[str, Any], model: object) -> KeyHistory:
    """Return a store's history, or derive it from the saved settings of a store of format 1.

    Args:
        stored_settings: `Store.settings`.
        model: The identity of the store's model, as for `RequestKeys.from_request`.
    """
    values = stored_settings.get("values", {})
    if "key_history" in stored_settings or not {"flow", "people", "testing"} <= values.keys():
        return stored_settings.get("key_history", {})
    digest, labels = stored_settings["model_digest"], get_stored_labels(stored_settings)
    inputs = values["flow"], values["people"], values["testing"]["crops"]
    scoring_key = compute_cache_key(digest, labels, *inputs)
    request_keys = RequestKeys.from_request(model, labels, stored_settings["set"])
    return request_keys.add_to_history({}, digest, scoring_key, compute_cache_key(values["link"]))


def get_stored_labels(stored_settings: Mapping[str, Any]) -> Labels:
    """Return the labels of a store's latest run."""
    text_labels = tuple(stored_settings.get("named", ()))
    trained_labels = tuple(name for name in stored_settings["labels"] if name not in text_labels)
    return Labels(trained_labels, text_labels)
