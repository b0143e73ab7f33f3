"""Exporters of stored tubes and tracks."""
