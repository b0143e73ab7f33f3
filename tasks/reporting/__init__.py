"""Reports, rendered videos and status text."""
