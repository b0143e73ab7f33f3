import cv2
import numpy as np
import pytest

import tvl1


def test_gray_matches_opencv():
    rgb = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    rgb[0, :2] = [[0], [255]]
    assert np.array_equal(tvl1.gray(rgb), cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY))


def test_flow_image_scales_by_16_and_clips():
    flow = np.array([[0, 0], [3, -4], [-20, 9]], np.float32)
    assert tvl1.flow_image(flow).tolist() == [[128, 128, 128], [176, 64, 208], [0, 255, 255]]


def test_quantize_flow_rounds_half_up_and_clips():
    flow = np.array([0, 1, 1 / 16, -1 / 16, -0.07, 16, -17], np.float32)
    assert tvl1.quantize_flow(flow).tolist() == [128, 136, 129, 128, 127, 255, 0]


@pytest.mark.parametrize("convert", [tvl1.gray, tvl1.flow_image])
@pytest.mark.parametrize("array", [np.zeros((4, 3)), np.zeros((4, 2), np.uint8)])
def test_conversions_reject_invalid_dtype_or_shape(convert, array):
    with pytest.raises(ValueError, match="must be"):
        convert(array)
