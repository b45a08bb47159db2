"""A trained model in memory and on disk, its index, and `Predictor`. Needs neither Lightning nor Hydra."""
