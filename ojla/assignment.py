"""Marginals over the m best assignments of tracks to boxes (sections 3.1 to 3.3).

A problem is a cost matrix (n, k + n) for n tracks and k boxes. Column k + i is the miss of track
i, and an infinite cost forbids a pair. A solution stores each column's track, or UNASSIGNED.
"""

import math

import numpy as np
from numpy.typing import NDArray

from ojla.jit_decorators import jit_allocating, jit_nonallocating
from ojla.state import create_record_dtype

Matrix = NDArray[np.float64]
Indices = NDArray[np.int64]

UNASSIGNED = -1
MAX_COST_GAP = 20.0
"""The search skips assignments that cost this much more than the best: relative weight 2e-9."""

COLUMN = create_record_dtype(i8="track predecessor is_visited", f8="potential distance")
"""One column of a solution: its track, its dual variable and the shortest-path search's state."""

PARTITION = create_record_dtype(i8="track column", f8="best_cost cost_gap")
"""A leaf of the partition tree. Its second-best solution omits the pair (track, column) and costs
``cost_gap`` more than its best. ``track`` is -1 if there is no second-best solution."""


@jit_nonallocating
def _find_shortest_path(
    cost: Matrix, columns: NDArray, track: int, target: int, max_distance: float
) -> int:
    """Run Dijkstra's algorithm on reduced costs, from ``track`` to the column ``target``.

    If ``target`` is UNASSIGNED, any unassigned column ends the path. Returns the column reached,
    or -1 if its distance is at least ``max_distance``.
    """
    column_count = len(columns)
    for j in range(column_count):
        columns[j].distance, columns[j].is_visited = math.inf, 0
    offset = 0.0 if target == UNASSIGNED else columns[target].potential - cost[track, target]
    predecessor = -1
    while True:
        nearest, min_distance = -1, max_distance
        for j in range(column_count):
            column = columns[j]
            if column.is_visited:
                continue
            # A path may continue from an unassigned column, which leaves another one unassigned.
            distance = offset - column.potential + (0.0 if track == UNASSIGNED else cost[track, j])
            if distance < column.distance and (predecessor != -1 or j != target):
                column.distance, column.predecessor = distance, predecessor
            if track == UNASSIGNED and column.track == UNASSIGNED:
                column.is_visited = 1
            elif column.distance < min_distance:
                nearest, min_distance = j, column.distance
        if nearest == -1:
            return -1
        column = columns[nearest]
        track, predecessor, column.is_visited = column.track, nearest, 1
        if nearest == target or (target == UNASSIGNED and track == UNASSIGNED):
            return nearest
        edge_cost = 0.0 if track == UNASSIGNED else cost[track, nearest]
        offset = min_distance + column.potential - edge_cost


@jit_nonallocating
def _augment_path(columns: NDArray, track: int, end_column: int) -> None:
    """Reassign the tracks along the path to ``end_column``, and update the dual variables."""
    path_length = columns[end_column].distance
    for j in range(len(columns)):
        if columns[j].is_visited:
            columns[j].potential += columns[j].distance - path_length
    j = end_column
    while columns[j].predecessor != -1:
        columns[j].track = columns[columns[j].predecessor].track
        j = columns[j].predecessor
    columns[j].track = track


@jit_nonallocating
def best_assignment(cost: Matrix, columns: NDArray) -> float:
    """Solve equation 1 under constraints 2a by shortest augmenting paths.

    Writes the solution to ``columns`` and returns its total cost.
    """
    for j in range(len(columns)):
        columns[j].track, columns[j].potential = UNASSIGNED, 0.0
    for track in range(len(cost)):
        end_column = _find_shortest_path(cost, columns, track, UNASSIGNED, math.inf)
        _augment_path(columns, track, end_column)
    total_cost = 0.0
    for j in range(len(columns)):
        if columns[j].track != UNASSIGNED:
            total_cost += cost[columns[j].track, j]
    return total_cost


@jit_nonallocating
def _find_second_best(
    cost: Matrix, columns: NDArray, partition: np.record, max_cost: float
) -> None:
    """Store in ``partition`` the cheapest reassignment with a total cost below ``max_cost``."""
    partition.cost_gap, partition.track = max_cost - partition.best_cost, -1
    for j in range(len(columns)):
        track = columns[j].track
        if track == UNASSIGNED:
            continue
        if _find_shortest_path(cost, columns, track, j, partition.cost_gap) != -1:
            partition.cost_gap, partition.track, partition.column = columns[j].distance, track, j


@jit_nonallocating
def _mask_costs(cost: Matrix, is_forbidden: NDArray[np.bool_], masked_cost: Matrix) -> None:
    for i in range(cost.shape[0]):
        for j in range(cost.shape[1]):
            masked_cost[i, j] = math.inf if is_forbidden[i, j] else cost[i, j]


@jit_allocating
def m_best(cost: Matrix, m: int) -> tuple[NDArray, NDArray, int]:
    """Find the ``m`` best assignments by binary tree partitioning (section 3.2).

    Each partition stores its best and second-best solution. The cheapest second-best is the next
    solution, and its partition splits on a pair that only the partition's best contains.

    Returns:
        The solutions (m, k + n), their partitions (m,) and the number of valid entries in both.
    """
    track_count, column_count = cost.shape
    solutions, partitions = np.empty((m, column_count), COLUMN), np.empty(m, PARTITION)
    is_forbidden = np.empty((m, track_count, column_count), np.bool_)
    masked_cost = np.empty((track_count, column_count), np.float64)
    for i in range(track_count):
        for j in range(column_count):
            is_forbidden[0, i, j] = False
    partitions[0].best_cost = best_assignment(cost, solutions[0])
    max_cost = partitions[0].best_cost + MAX_COST_GAP
    if m > 1:
        _find_second_best(cost, solutions[0], partitions[0], max_cost)
    for child in range(1, m):
        parent, child_cost = -1, math.inf
        for index in range(child):
            partition = partitions[index]
            if partition.track != -1 and partition.best_cost + partition.cost_gap < child_cost:
                parent, child_cost = index, partition.best_cost + partition.cost_gap
        if parent == -1:
            return solutions, partitions, child
        track, column = partitions[parent].track, partitions[parent].column
        for j in range(column_count):
            solutions[child, j] = solutions[parent, j]
            for i in range(track_count):
                is_forbidden[child, i, j] = is_forbidden[parent, i, j]
        _mask_costs(cost, is_forbidden[child], masked_cost)
        end_column = _find_shortest_path(masked_cost, solutions[child], track, column, math.inf)
        _augment_path(solutions[child], track, end_column)
        partitions[child].best_cost = child_cost
        for j in range(column_count):
            is_forbidden[child if j == column else parent, track, j] = True
        for index in (parent, child):
            _mask_costs(cost, is_forbidden[index], masked_cost)
            _find_second_best(masked_cost, solutions[index], partitions[index], max_cost)
    return solutions, partitions, m


@jit_allocating
def _enumerate_assignments(cost: Matrix, max_count: int) -> tuple[NDArray, NDArray, int]:
    """Return all assignments in the format of `m_best`. ``max_count`` must bound their number."""
    track_count, column_count = cost.shape
    solutions = np.empty((max_count + 1, column_count), COLUMN)
    partitions = np.empty(max_count, PARTITION)
    candidate, track_columns = solutions[max_count], np.empty(track_count, np.int64)
    for j in range(column_count):
        candidate[j].track = UNASSIGNED
    solution_count, track, track_columns[0] = 0, 0, -1
    while track >= 0:
        j = track_columns[track] + 1
        if j > 0:
            candidate[j - 1].track = UNASSIGNED
        while j < column_count and (candidate[j].track != UNASSIGNED or cost[track, j] == math.inf):
            j += 1
        if j == column_count:
            track -= 1
            continue
        track_columns[track], candidate[j].track = j, track
        if track + 1 < track_count:
            track += 1
            track_columns[track] = -1
            continue
        partitions[solution_count].best_cost = 0.0
        for j in range(column_count):
            solutions[solution_count, j].track = candidate[j].track
        for i in range(track_count):
            partitions[solution_count].best_cost += cost[i, track_columns[i]]
        solution_count += 1
    return solutions, partitions, solution_count


@jit_allocating
def marginals(cost: Matrix, m: int) -> Matrix:
    """Equation 7 as exp(-q): the probability of each pair over the ``m`` best assignments."""
    track_count, column_count = cost.shape
    probabilities, max_count = np.empty((track_count, column_count), np.float64), 1
    for i in range(track_count):
        allowed_count = 0
        for j in range(column_count):
            probabilities[i, j] = 0.0
            allowed_count += cost[i, j] < math.inf
        if max_count <= m:
            max_count *= allowed_count
    solutions, partitions, solution_count = (
        _enumerate_assignments(cost, max_count) if max_count <= m else m_best(cost, m)
    )
    min_cost, weight_sum = math.inf, 0.0
    for index in range(solution_count):
        if partitions[index].best_cost < min_cost:
            min_cost = partitions[index].best_cost
    for index in range(solution_count):
        weight_sum += math.exp(min_cost - partitions[index].best_cost)
    for index in range(solution_count):
        weight = math.exp(min_cost - partitions[index].best_cost) / weight_sum
        for j in range(column_count):
            if solutions[index, j].track != UNASSIGNED:
                probabilities[solutions[index, j].track, j] += weight
    return probabilities


@jit_allocating
def choose(probabilities: Matrix) -> Indices:
    """Section 3.3: return each track's most probable column, or -1 if none remains.

    Independent choices could assign one box to two tracks, which violates constraint 2a-ii.
    Tracks therefore choose in order of probability, and each chosen column of ``probabilities``
    is zeroed in place.
    """
    track_count, column_count = probabilities.shape
    track_columns, confidences = np.empty(track_count, np.int64), np.empty(track_count, np.float64)
    assigned_column = -1
    for i in range(track_count):
        track_columns[i], confidences[i] = assigned_column, 0.0
    for _ in range(track_count):
        best_track = -1
        for i in range(track_count):
            if confidences[i] < 0:  # Already assigned.
                continue
            if track_columns[i] == assigned_column:
                track_columns[i], confidences[i] = -1, 0.0
                for j in range(column_count):
                    if probabilities[i, j] > confidences[i]:
                        track_columns[i], confidences[i] = j, probabilities[i, j]
            if best_track == -1 or confidences[i] > confidences[best_track]:
                best_track = i
        assigned_column, confidences[best_track] = track_columns[best_track], -1.0
        for i in range(track_count if assigned_column != -1 else 0):
            probabilities[i, assigned_column] = 0.0
    return track_columns
