"""Parsers of detections, tubes and annotations."""
