"""Compares losses fairly: the search, its record on disk, and its table and plot. No Hydra, no Lightning."""
