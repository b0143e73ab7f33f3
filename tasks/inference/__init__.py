"""From windows to action scores to tubes."""
