"""Real jobs under torchrun."""
