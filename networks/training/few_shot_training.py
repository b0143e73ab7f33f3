"""Fits a linear scorer to a few examples. Importing this module does not load torch.

Features are whitened with the covariance of unlabelled windows, which may contain the action.
Ridge regression then moves the examples to 1 and the known negatives to 0, which is also the mean
of the unlabelled windows. Its prior mean is the score of the label's text.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit, ndtr, softmax

from tubeflow.networks.classification.embedding_layout import APPEARANCE_WIDTH

type Floats = NDArray[np.floating]
type Flags = NDArray[np.bool_]

FOLD_COUNT = 5
# The total variance of the motion and pose features, relative to the image embedding's.
_MOTION_VARIANCE = 1.0
# Added to the diagonal of the covariance, in the same unit.
_SHRINKAGE = 0.03
# The ridge penalty, relative to the mean squared norm of a whitened window.
_RIDGE_PENALTY = 0.5
# The prior mean and deviation of the coefficient of the standardised text score.
_TEXT_MEAN, _TEXT_DEVIATION = 0.15, 0.3
# The examples' mean text score from which a name counts as descriptive, and has that prior in full.
_DESCRIPTIVE_TEXT_SCORE = 1.5
# The log odds, for each standard deviation of their score, that a candidate is the actor.
_ACTOR_SHARPNESS = 1.0
# The prior mean and variance of the examples' standardised scores, and their weight as a number of
# examples. The variance is large because neither class is quite normal.
_PRIOR_SEPARATION, _PRIOR_VARIANCE, _PRIOR_EXAMPLE_COUNT = 2.5, 6.0, 3
_MIN_SEPARATION = 0.5
_MIN_PREVALENCE, _MAX_PREVALENCE = 0.01, 0.3
_MAD_TO_DEVIATION = 1.4826


class Candidates(NamedTuple):
    """For one label, the role of each row of `FeatureSpace.candidates`: a person in an example."""

    example_indices: NDArray[np.intp]
    #: Whether the example shows the label. At least one of its candidates is then an actor.
    is_positive: Flags
    #: Whether the candidate is known not to perform the action.
    is_negative: Flags
    #: The prior weight, from 0 to 1, of being the example's actor.
    saliences: Floats
    #: The candidates of one group are held out together.
    groups: NDArray[np.intp]


class LinearScorer(NamedTuple):
    """Weights (E,) and a bias for the output of `compress_features`."""

    weights: Floats
    bias: float


class LabelFit(NamedTuple):
    """A label's calibrated log odds, and the evidence of their quality."""

    scorer: LinearScorer
    #: Each candidate's probability from the cross-validation fold that held it out.
    held_out_probabilities: Floats
    #: The fraction of the unlabelled windows whose probability is at least 0.5.
    match_fraction: float


class FeatureSpace:
    """Whitened coordinates in the span of the candidates, so a fit costs min(N, E) cubed.

    Args:
        background: A sample (M, E) of the store's windows.
        candidates: The mean features (N, E) of each person in each example.
    """

    def __init__(self, background: Floats, candidates: Floats) -> None:
        self._mean = background.mean(0)
        self._centred = background - self._mean, candidates - self._mean
        variances = background.var(0)
        motion_width = len(variances) - APPEARANCE_WIDTH
        motion_variances, image_variances = np.split(variances + 1e-6, [motion_width])
        # The floor keeps a feature that is constant in this store from dominating elsewhere.
        motion_variances += 0.05 * motion_variances.mean()
        scales = np.concatenate([
            np.sqrt(_MOTION_VARIANCE / (motion_width * motion_variances)),
            1 / np.sqrt(APPEARANCE_WIDTH * image_variances),
        ])  # fmt: skip
        scaled_background, scaled = (rows * scales for rows in self._centred)
        covariance = (scaled_background.T @ scaled_background).astype(float) / len(background)
        covariance[np.diag_indices_from(covariance)] += _SHRINKAGE
        span = np.linalg.qr(scaled.T.astype(float)).Q
        directions = np.linalg.solve(covariance, span)
        basis = np.linalg.solve(np.linalg.cholesky(span.T @ directions), directions.T).T
        basis /= np.sqrt(np.square(scaled @ basis).sum(1).mean()) + 1e-9
        self._basis = (scales[:, None] * basis).astype(np.float32)
        self.background, self.candidates = (rows @ self._basis for rows in self._centred)

    def fit_similarity(self) -> LinearScorer:
        """Return the similarity to the mean candidate, in deviations from the background's."""
        coefficients = self.candidates.mean(0)
        centre, deviation = _measure_distribution(self.background @ coefficients)
        weights = self._basis @ coefficients / deviation
        return LinearScorer(weights, float(-self._mean @ weights - centre / deviation))

    def fit_label(self, roles: Candidates, is_unlabelled: Flags, text_weights: Floats) -> LabelFit:
        """Fit and calibrate one label.

        Args:
            roles: The candidates' roles. The positives must span at least two groups.
            is_unlabelled: False for the background rows that lie in the label's examples.
            text_weights: (APPEARANCE_WIDTH,): the linear scorer of the label's name.
        """
        text_weights = np.pad(text_weights, (len(self._mean) - APPEARANCE_WIDTH, 0))
        text_weights = text_weights / ((self._centred[0] @ text_weights).std() + 1e-9)
        background, candidates = (
            np.column_stack([coordinates, rows @ text_weights]).astype(float)
            for coordinates, rows in zip(
                (self.background, self.candidates), self._centred, strict=True
            )
        )
        problem = _RidgeProblem(background[is_unlabelled], candidates, roles)
        folds, held_out_scores = _assign_folds(roles), np.empty(len(candidates))
        for fold in np.unique(folds):
            coefficients, offset = problem.fit_coefficients(folds != fold)
            held_out_scores[folds == fold] = candidates[folds == fold] @ coefficients + offset
        coefficients, offset = problem.fit_coefficients(np.ones(len(candidates), bool))
        background_scores = problem.background @ coefficients + offset
        example_scores = [
            _weigh_actors(roles.saliences[rows], held_out_scores[rows]) @ held_out_scores[rows]
            for rows in _group_examples(roles, roles.is_positive)
        ]
        slope, intercept = _calibrate_scores(np.array(example_scores), background_scores)
        weights = slope * (self._basis @ coefficients[:-1] + text_weights * coefficients[-1])
        return LabelFit(
            LinearScorer(weights, float(slope * offset + intercept - self._mean @ weights)),
            expit(slope * held_out_scores + intercept),
            float((slope * background_scores + intercept >= 0).mean()),
        )


@dataclass(frozen=True)
class _RidgeProblem:
    """Whitened coordinates, whose last column is the standardised text score."""

    background: Floats
    candidates: Floats
    roles: Candidates

    def fit_coefficients(self, is_training: Flags) -> tuple[Floats, float]:
        """Return coefficients and an offset that standardise the background's scores."""
        positives = self._infer_actors(is_training)
        is_negative = self.roles.is_negative & is_training
        negatives = self.candidates[is_negative] * np.sqrt(self.roles.saliences[is_negative, None])
        rows = np.vstack([positives, negatives])
        text_trust = _compute_text_trust(positives[:, -1].mean())
        rows[:, -1] *= text_trust
        residuals: Floats = (np.arange(len(rows)) < len(positives)) - _TEXT_MEAN * rows[:, -1]
        penalties = np.full(rows.shape[1], _RIDGE_PENALTY)
        penalties[-1] /= _TEXT_DEVIATION**2
        coefficients = np.linalg.solve(rows.T @ rows + np.diag(penalties), rows.T @ residuals)
        coefficients[-1] = text_trust * (coefficients[-1] + _TEXT_MEAN)
        centre, deviation = _measure_distribution(self.background @ coefficients)
        return coefficients / deviation, -centre / deviation

    def _infer_actors(self, is_training: Flags) -> Floats:
        """Return each example's mean candidate, weighted by similarity to the other examples."""
        examples = _group_examples(self.roles, self.roles.is_positive & is_training)
        saliences, candidates = self.roles.saliences, self.candidates
        means = np.array([np.average(candidates[x], 0, saliences[x]) for x in examples])
        ambiguous = [index for index, rows in enumerate(examples) if len(rows) > 1]
        for _ in range(2):
            directions = (means.sum(0) - means[ambiguous]) / max(len(means) - 1, 1)
            directions[:, -1] = _TEXT_MEAN * _compute_text_trust(directions[:, -1])
            directions /= (self.background @ directions.T).std(0)[:, None] + 1e-9
            for index, direction in zip(ambiguous, directions, strict=True):
                rows = examples[index]
                weights = _weigh_actors(saliences[rows], candidates[rows] @ direction)
                means[index] = weights @ candidates[rows]
        return means


def _compute_text_trust(example_text_scores: Floats | np.floating) -> Floats:
    """Return a weight from 0, for a name that says nothing about the examples, to 1."""
    return np.clip(example_text_scores / _DESCRIPTIVE_TEXT_SCORE, 0, 1)


def _group_examples(roles: Candidates, is_selected: Flags) -> list[NDArray[np.intp]]:
    """Return the selected candidates' indices, for each example that has any."""
    rows = np.flatnonzero(is_selected)
    return np.split(rows, np.flatnonzero(np.diff(roles.example_indices[rows])) + 1)


def _weigh_actors(saliences: Floats, scores: Floats) -> Floats:
    return softmax(np.log(saliences) + _ACTOR_SHARPNESS * scores)


def _assign_folds(roles: Candidates) -> NDArray[np.intp]:
    """Deal the groups to folds, those with positives first, so that every fold has some."""
    positive_groups = np.unique(roles.groups[roles.is_positive])
    order = np.concatenate([positive_groups, np.setdiff1d(roles.groups, positive_groups)])
    ranks = np.empty(order.max() + 1, int)
    ranks[order] = np.arange(len(order))
    return ranks[roles.groups] % min(len(positive_groups), FOLD_COUNT)


def _measure_distribution(scores: Floats) -> tuple[float, float]:
    """Return a centre and a deviation that a minority of unlabelled positives hardly affects."""
    centre = np.median(scores)
    robust_deviation = float(_MAD_TO_DEVIATION * np.median(abs(scores - centre)))
    return float(centre), max(robust_deviation, float(0.5 * scores.std()), 1e-6)


def _calibrate_scores(example_scores: Floats, background_scores: Floats) -> tuple[float, float]:
    """Return the slope and intercept of the log odds of two normal classes of equal variance."""
    prior_scores = np.full(_PRIOR_EXAMPLE_COUNT, _PRIOR_SEPARATION)
    separation = max(np.append(example_scores, prior_scores).mean(), _MIN_SEPARATION)
    squared_error = np.square(example_scores - example_scores.mean()).sum()
    positive_variance = (squared_error + _PRIOR_VARIANCE * _PRIOR_EXAMPLE_COUNT) / (
        len(example_scores) - 1 + _PRIOR_EXAMPLE_COUNT
    )
    # Half of the unlabelled positives exceed the examples' mean, beside the negatives' tail.
    excess = (background_scores > separation).mean() - ndtr(-separation)
    prevalence = np.clip(2 * excess, _MIN_PREVALENCE, _MAX_PREVALENCE)
    slope = 2 * separation / (1 + positive_variance)
    return slope, logit(prevalence) - slope * separation / 2
