"""Action classifiers."""
