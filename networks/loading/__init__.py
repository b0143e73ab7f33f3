"""Model directories: cards, weights and architectures."""
