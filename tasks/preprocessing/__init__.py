"""Sampled frames, optical flow, shots and part maps."""
