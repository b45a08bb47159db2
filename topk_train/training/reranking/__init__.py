"""Fits the second stage after the first has been trained, and measures the two together."""
