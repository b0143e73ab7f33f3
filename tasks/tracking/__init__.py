"""Person boxes and tracks."""
