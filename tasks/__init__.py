"""The stages of one video, as plain functions."""
