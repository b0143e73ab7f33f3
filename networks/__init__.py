"""The neural networks, their shipped weights and their training."""
