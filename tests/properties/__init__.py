"""Random models and random programs, held against the plain model."""
