"""The labels that a run scores: a model's trained labels, and labels scored from their text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from tubeflow.errors import ConfigurationError

MAX_LABEL_COUNT = 1_000
MAX_LABEL_LENGTH = 100


@dataclass(frozen=True)
class Labels:
    """The score columns of a run. `trained_labels` holds all of a model's labels or none."""

    trained_labels: tuple[str, ...]
    text_labels: tuple[str, ...] = ()

    @property
    def all_labels(self) -> tuple[str, ...]:
        """Every label, in the order of the score columns."""
        return self.trained_labels + self.text_labels

    @property
    def request(self) -> tuple[tuple[str, ...], bool]:
        """What the user chose: the text labels, and whether the model's own are scored too."""
        return self.text_labels, bool(self.trained_labels)


@dataclass(frozen=True)
class RequestedLabels:
    """The labels that a user requests, for any model. Empty `names` selects the trained labels."""

    names: tuple[str, ...] = ()
    text_only: bool = False

    @classmethod
    def parse_labels(cls, labels: str | Iterable[str] | None) -> Self | None:
        """Normalise whitespace, and drop case-insensitive duplicates.

        Args:
            labels: The comma-separated value of `--labels`, or a list of labels.

        Returns:
            A text-only request, or None for None, which leaves a store's labels unchanged.

        Raises:
            ConfigurationError: There are too many labels, or one is too long.
        """
        if labels is None:
            return None
        raw_names = labels.split(",") if isinstance(labels, str) else labels
        names = list(filter(None, (" ".join(name.split()) for name in raw_names)))
        max_length = max(map(len, names), default=0)
        if len(names) > MAX_LABEL_COUNT or max_length > MAX_LABEL_LENGTH:
            raise ConfigurationError(
                f"--labels takes up to {MAX_LABEL_COUNT:,} labels of up to {MAX_LABEL_LENGTH} "
                f"characters each; got {len(names):,}, the longest with {max_length} characters. "
                "Separate labels with commas."
            )
        unique_names = {name.casefold(): name for name in reversed(names)}
        return cls(tuple(sorted(unique_names.values(), key=names.index)), text_only=True)

    def resolve_labels(self, model_labels: Sequence[str]) -> Labels:
        """Split the request into trained and text labels.

        Args:
            model_labels: The labels that the model was trained on.

        Returns:
            Text labels alone if the request is text-only or shares no label with the model.
            Otherwise all of `model_labels`, and the remaining names as text labels.
        """
        if self.names and (self.text_only or set(self.names).isdisjoint(model_labels)):
            return Labels((), self.names)
        return Labels(tuple(model_labels), tuple(n for n in self.names if n not in model_labels))
