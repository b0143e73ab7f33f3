import itertools

import numba
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from ojla import assignment


@numba.njit
def solve_assignment(cost, m):
    solutions, partitions, solution_count = assignment.m_best(cost, m)
    return solutions[:solution_count], partitions[:solution_count], assignment.marginals(cost, m)


def generate_costs(rng, track_count, box_count, has_ties=False):
    values = (
        rng.integers(0, 3, (track_count, box_count + 1))
        if has_ties
        else 3 * rng.random((track_count, box_count + 1))
    )
    cost = np.full((track_count, box_count + track_count), np.inf)
    cost[:, :box_count] = np.where(
        rng.random((track_count, box_count)) < 0.75, values[:, :-1], np.inf
    )
    cost[np.arange(track_count), box_count + np.arange(track_count)] = values[:, -1]
    return cost


def enumerate_assignments(cost):
    allowed_columns = [np.flatnonzero(np.isfinite(row)) for row in cost]
    assignments = [
        columns
        for columns in itertools.product(*allowed_columns)
        if len(set(columns)) == len(columns)
    ]
    return sorted((cost[np.arange(len(cost)), columns].sum(), columns) for columns in assignments)


@pytest.mark.parametrize("has_ties", [False, True])
def test_m_best_matches_brute_force(has_ties):
    rng = np.random.default_rng(0)
    for _ in range(400):
        cost = generate_costs(rng, rng.integers(1, 6), rng.integers(0, 6), has_ties)
        m = int(rng.choice([1, 2, 7, 40, 1000]))
        solutions, partitions, _ = solve_assignment(cost, m)
        expected = enumerate_assignments(cost)
        assert partitions["best_cost"] == pytest.approx(
            [total_cost for total_cost, _ in expected[:m]]
        )
        total_costs = {columns: total_cost for total_cost, columns in expected}
        assignments = [tuple(np.argsort(solution["track"])[-len(cost) :]) for solution in solutions]
        assert len(set(assignments)) == len(assignments)
        assert [total_costs[columns] for columns in assignments] == pytest.approx(
            partitions["best_cost"]
        )


def test_marginals_match_brute_force_when_enumerated_or_partitioned():
    rng = np.random.default_rng(1)
    for _ in range(400):
        cost = generate_costs(rng, rng.integers(1, 6), rng.integers(0, 6))
        m = int(rng.choice([1, 3, 10, 100, 1000]))
        expected = np.zeros_like(cost)
        for total_cost, columns in enumerate_assignments(cost)[:m]:
            expected[np.arange(len(cost)), columns] += np.exp(-total_cost)
        np.testing.assert_allclose(
            solve_assignment(cost, m)[2], expected / expected[0].sum(), atol=1e-12
        )


def test_best_assignment_matches_scipy_on_large_problems():
    rng = np.random.default_rng(2)
    for track_count, box_count in [(80, 100), (100, 60)]:
        cost = generate_costs(rng, track_count, box_count)
        total_costs = solve_assignment(cost, 5)[1]["best_cost"]
        assert total_costs[0] == pytest.approx(cost[linear_sum_assignment(cost)].sum())
        assert len(total_costs) == 5
        assert (np.diff(total_costs) >= 0).all()


def test_choose_assigns_contested_box_to_one_track():
    probabilities = np.array([[0.45, 0.3, 0.25, 0.0], [0.5, 0.1, 0.0, 0.4]])
    assert assignment.choose(probabilities).tolist() == [1, 0]
