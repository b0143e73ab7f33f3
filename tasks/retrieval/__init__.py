"""Queries on stored embeddings: search and few-shot labels. No video is decoded."""
