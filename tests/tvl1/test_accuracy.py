import cv2
import numpy as np
import pytest

import tvl1

# Mean end-point errors of OpenCV 5.1's DualTVL1, which takes seconds per pair.
OPENCV_ERRORS = {"Grove2": 0.157, "Hydrangea": 0.193, "RubberWhale": 0.157, "Urban2": 3.56}


def compute_endpoint_error(a, b):
    return np.linalg.norm(a - b, axis=-1)


def compute_mean_errors(middlebury, compute_flow):
    return {
        name: np.nanmean(compute_endpoint_error(compute_flow(frames), truth))
        for name, (frames, truth) in middlebury.items()
    }


@pytest.mark.parametrize("preset", tvl1.PRESETS)
@pytest.mark.parametrize("shape", [(96, 128), (75, 101)])
def test_flow_recovers_subpixel_translation(generate_frames, preset, shape):
    flow = tvl1.flow(generate_frames(3, *shape), preset)
    assert flow.shape == (2, *shape, 2) and flow.dtype == np.float32
    assert compute_endpoint_error(flow[:, 8:-8, 8:-8], (1.5, -0.75)).mean() < 0.1


@pytest.mark.parametrize("preset", ["default", "fast"])
def test_flow_recovers_large_translation(generate_frames, preset):
    flow = tvl1.flow(generate_frames(2, 240, 320, dx=-14, dy=9), preset)
    assert compute_endpoint_error(flow[:, 32:-32, 32:-32], (-14, 9)).mean() < 0.1


def test_flow_preserves_motion_boundary(generate_frames):
    frames, patch = generate_frames(dx=0, dy=0), 255 - generate_frames(dx=0, dy=0)[0, :40, :40]
    frames[0, 30:70, 40:80] = frames[1, 30:70, 43:83] = patch
    truth = np.zeros((96, 128, 2))
    truth[30:70, 40:80, 0] = 3
    assert (compute_endpoint_error(tvl1.flow(frames)[0], truth) < 0.5).mean() > 0.97


def test_fast_preset_solves_single_level_pyramid(generate_frames):
    flow = tvl1.flow(generate_frames(2, 24, 24, dx=1, dy=0), "fast")
    assert compute_endpoint_error(flow, (1, 0)).mean() < 0.1


def test_default_preset_meets_middlebury_error_bound(middlebury):
    actual = compute_mean_errors(middlebury, lambda frames: tvl1.flow(frames)[0])
    assert np.mean(list(actual.values())) <= 0.26
    assert all(actual[name] <= error + 0.04 for name, error in OPENCV_ERRORS.items())


def test_fast_preset_has_lower_error_than_dis(middlebury):
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    reference = compute_mean_errors(middlebury, lambda frames: dis.calc(*frames, None))
    actual = compute_mean_errors(middlebury, lambda frames: tvl1.flow(frames, "fast")[0])
    assert sum(actual.values()) < sum(reference.values())


@pytest.mark.parametrize("shape", [(64, 80), (47, 61), (17, 19)])
def test_opencv_preset_matches_opencv(generate_frames, shape):
    frames = generate_frames(2, *shape)
    reference = cv2.optflow.DualTVL1OpticalFlow_create().calc(*frames, None)
    assert (
        np.quantile(compute_endpoint_error(tvl1.flow(frames, "opencv")[0], reference), 0.95) < 0.1
    )


def test_opencv_method_matches_opencv_without_early_stopping(generate_frames):
    """Early stopping is disabled, because rounding can shift it by one iteration."""
    frames = generate_frames(2, 47, 61)
    opencv_solver = cv2.optflow.DualTVL1OpticalFlow_create(warps=2, epsilon=0, outerIterations=2)
    options = tvl1.Options(
        method="opencv", theta=0.3, scales=5, scale_step=0.8, warps=2, iterations=60
    )
    assert (
        compute_endpoint_error(
            tvl1.flow(frames, options)[0], opencv_solver.calc(*frames, None)
        ).max()
        < 0.01
    )


def test_opencv_preset_matches_opencv_on_rubber_whale(middlebury):
    frames, _ = middlebury["RubberWhale"]
    reference = cv2.optflow.DualTVL1OpticalFlow_create().calc(*frames, None)
    assert (compute_endpoint_error(tvl1.flow(frames, "opencv")[0], reference) <= 0.1).mean() >= 0.99


def test_still_threshold_preserves_small_moving_object_and_ignores_previous_pairs(generate_frames):
    background = generate_frames(1, 120, 157)[0]
    frames = np.stack([background, background])
    frames[0, 40:56, 60:72] = frames[1, 40:56, 62:74] = 255 - background[:16, :12]
    noise = np.random.default_rng(0).integers(-1, 2, frames.shape)
    frames = (frames + noise).clip(0, 255).astype(np.uint8)
    options = tvl1.Options(still_threshold=2)
    flow, expected = tvl1.flow(frames, options)[0], tvl1.flow(frames)[0]
    assert 0 < abs(flow - expected).mean() < 0.03
    assert abs(flow[43:53, 63:69] - (2, 0)).mean() < 0.1
    video = np.concatenate([generate_frames(2, 120, 157, dx=5), frames])
    assert np.array_equal(tvl1.flow(video, options, threads=1)[-1], flow)
