"""Train the model `everyday` on the cached features, and cross-validate it.

python benchmarks/everyday/train.py DATA CACHE OUT

Run image_features.py and video_features.py first. The heads of the folds go into CACHE, for
validate.py.
"""

import argparse
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from annotations import STATIC
from examples import FOLD_COUNT, Still, Video, encode_labels, read_stills, read_videos, split_tracks
from scipy.optimize import minimize
from scipy.special import logit

from tubeflow.networks.backbones.weight_files import fetch_backbone_files
from tubeflow.networks.backbones.xclip_text import XClipTextEncoder
from tubeflow.networks.classification.multi_label_head import (
    CONTEXTS_S,
    MOTION_WIDTH,
    OUTLINE_WIDTH,
    POSE_WIDTH,
    MultiLabelHead,
)
from tubeflow.networks.loading.model_card import SEGMENTER_FILE, ModelCard, read_card
from tubeflow.networks.loading.model_loader import save_model
from tubeflow.networks.options import NetworkOptions
from tubeflow.networks.training.multi_label_training import (
    PartialLabels,
    fit_flow_link,
    fit_image_link,
)

#: Each label, with the words that its RGB weights start from. annotations.py has six more, which do
#: not reach a precision of 75% and a recall of 60%: jump, bend, wave, clap, hug and fight.
LABELS = {
    "stand": "standing", "sit": "sitting", "lie": "lying down", "walk": "walking",
    "run": "running", "fall": "falling down", "ride_bike": "riding a bicycle", "drink": "drinking",
    "phone": "using a phone", "read": "reading", "use_computer": "using a computer",
}  # fmt: skip
SETTINGS = (
    "people.max_people=100", "people.min_size=0", "link.label_threshold=0.4",
    "link.no_action_weight=0", "link.window_s=0.5", "link.evidence_s=0.5", "link.smoothing_s=0",
)  # fmt: skip
TEXT_WEIGHT = 0.3
#: A still image says nothing of these to the flow link.
MOTION_LABELS = ("wave", "clap", "drink", "hug", "fight")
BORROWED_MOTION_WEIGHT = 0.5
VALIDATION_SOURCES = ("har15",)


class Trainer:
    """Holds the training rows: the windows of every track, and then the still images."""

    def __init__(self, videos: list[Video], stills: list[Still]) -> None:
        self.tracks, fields, folds, sources = [], [], [], []
        for video in videos:
            for actor_id, vectors, times_s in split_tracks(video):
                if annotations := [x for x in video.annotations if x.actor_id == actor_id]:
                    self.tracks.append((vectors, times_s))
                    fields.append(encode_labels(annotations, times_s, list(LABELS)))
                    folds += [video.fold] * len(times_s)
                    sources += [video.source] * len(times_s)
        self.window_count = len(folds)
        stills = [
            x for x in stills if x.features is not None and x.source not in VALIDATION_SOURCES
        ]
        fields += [encode_labels(x.annotations, np.zeros(1), list(LABELS)) for x in stills]
        self.folds = np.array(folds + [x.fold for x in stills])
        self.sources = np.array(sources + [x.source for x in stills])
        rows = [vectors[:, MOTION_WIDTH:] for vectors, _ in self.tracks]
        self.features = torch.tensor(np.vstack([*rows, *(x.features for x in stills)]))
        self.labels = PartialLabels(
            *(torch.tensor(np.concatenate(x)) for x in zip(*fields, strict=True))
        )
        encoder = XClipTextEncoder(fetch_backbone_files())
        weights = encoder.compute_linear_head(list(LABELS.values()), self.features[:, POSE_WIDTH:])
        self.text_weights = torch.nn.functional.pad(TEXT_WEIGHT * weights, (0, 0, 0, 2))

    def fit_heads(self, held_out_masks: list[np.ndarray]) -> list[MultiLabelHead]:
        """Fit a head for each mask, without its rows. The first FOLD_COUNT must be the folds."""
        heads = [MultiLabelHead(list(LABELS)).eval() for _ in held_out_masks]
        logits = np.empty((len(self.features), len(LABELS) + 2), np.float32)
        for index, (head, is_held_out) in enumerate(zip(heads, held_out_masks, strict=True)):
            labels = leave_out_rows(self.labels, is_held_out)
            fit_image_link(head, self.features, labels, self.text_weights)
            if index < FOLD_COUNT:
                logits[is_held_out] = head.image_link(self.features[is_held_out]).detach()
        contexts, image_logits, flow_labels = self.build_flow_rows(heads[0], logits)
        for index, (head, is_held_out) in enumerate(zip(heads, held_out_masks, strict=True)):
            fit_flow_link(head, contexts, image_logits, leave_out_rows(flow_labels, is_held_out))
            if index < FOLD_COUNT:
                members = head.flow_link(contexts[is_held_out], image_logits[is_held_out])
                logits[is_held_out] = members.mean(0).detach()
        calibration = fit_calibration(heads[0], logits, flow_labels)
        for head in heads:
            head.calibration = calibration
        return heads

    def build_flow_rows(
        self, head: MultiLabelHead, logits: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, PartialLabels]:
        """Return the flow link's inputs and labels, given held-out logits of the image link.

        A still image borrows the motion of a window, so that the link learns to trust the image for
        what needs no motion: a resting window for a resting posture, and otherwise any window.
        """
        pieces = np.split(logits, np.cumsum([len(times_s) for _, times_s in self.tracks]))
        inputs = [
            head.build_contexts(x, y, t) for (x, t), y in zip(self.tracks, pieces, strict=False)
        ]
        contexts, image_logits = (np.concatenate(x) for x in zip(*inputs, strict=True))

        may_be_true, may_be_false, weights = (x.numpy().copy() for x in self.labels)
        columns, stills = [*LABELS, "other", "person"], slice(self.window_count, None)
        is_moving_posture = head.is_posture & ~np.isin(columns, [*STATIC])
        is_resting = ~may_be_true[:, is_moving_posture].any(1)
        random, windows = np.random.default_rng(0), np.arange(self.window_count)
        donors = np.where(
            is_resting[stills],
            random.choice(windows[is_resting[windows]], len(pieces[-1])),
            random.choice(windows, len(pieces[-1])),
        )
        borrowed = contexts[donors].reshape(len(donors), len(CONTEXTS_S), -1)
        outlines = self.features[stills, :OUTLINE_WIDTH].numpy()
        borrowed[:, :, MOTION_WIDTH:] = np.hstack([outlines, head.normalize_logits(pieces[-1])])[
            :, None
        ]
        may_be_true[stills] |= ~is_resting[stills, None] & head.is_posture
        for masks in may_be_true, may_be_false:
            masks[stills] |= np.isin(columns, MOTION_LABELS)
        weights[stills] *= BORROWED_MOTION_WEIGHT
        return (
            torch.tensor(np.vstack([contexts, borrowed.reshape(len(donors), -1)])),
            torch.tensor(np.vstack([image_logits, pieces[-1]])),
            PartialLabels(*map(torch.tensor, (may_be_true, may_be_false, weights))),
        )


def leave_out_rows(labels: PartialLabels, is_held_out: np.ndarray) -> PartialLabels:
    return labels._replace(weights=labels.weights * torch.tensor(~is_held_out))


def fit_calibration(
    head: MultiLabelHead, logits: np.ndarray, labels: PartialLabels
) -> torch.Tensor:
    """Fit each label's slope and intercept to held-out logits, where its truth is known."""
    may_be_true, may_be_false, weights = (x.numpy() for x in labels)
    is_alone = may_be_true[:, head.is_posture].sum(1, keepdims=True) == 1
    is_true = may_be_true & np.where(head.is_posture, is_alone, ~may_be_false)
    log_odds, lines = logit(head.compute_probabilities(logits).clip(1e-5, 1 - 1e-5)), []
    for column in range(len(LABELS)):
        rows = is_true[:, column] | ~may_be_true[:, column]
        signs, x = np.where(is_true[rows, column], 1, -1), log_odds[rows, column]

        def compute_loss(line, signs=signs, x=x, weights=weights[rows]):
            penalty = 20 * (line[0] - 1) ** 2 + 5 * line[1] ** 2
            return weights @ np.logaddexp(0, -signs * (line[0] * x + line[1])) + penalty

        lines.append(minimize(compute_loss, [1, 0]).x)
    return torch.tensor(np.transpose(lines), dtype=torch.float32).contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "cache", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--hold-out", nargs="*", default=[], help="Also fit without each source.")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    videos, stills = (
        list(read_videos(args.data, args.cache)),
        list(read_stills(args.data, args.cache)),
    )
    trainer = Trainer(videos, stills)
    masks = {fold: trainer.folds == fold for fold in range(FOLD_COUNT)}
    masks |= {source: trainer.sources == source for source in [*args.hold_out, "none"]}
    heads = dict(zip(masks, trainer.fit_heads(list(masks.values())), strict=True))
    (args.cache / "heads.pickle").write_bytes(pickle.dumps(heads))
    counts = Counter(x.source for x in [*videos, *stills] if x.source not in VALIDATION_SOURCES)
    card = ModelCard(
        directory=args.out, name="everyday", labels=tuple(LABELS), settings=SETTINGS,
        network=NetworkOptions(net="descriptors"), training={"examples": counts},
        trained_on={
            f"{x.source}/{x.clip.name}": x.features["fingerprint"]
            for x in videos if x.features["fingerprint"]
        },
    )  # fmt: skip
    save_model(card, read_card("jhmdb").directory / SEGMENTER_FILE, heads["none"])


if __name__ == "__main__":
    main()
