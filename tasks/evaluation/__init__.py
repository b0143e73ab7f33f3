"""Metrics and ablations."""
