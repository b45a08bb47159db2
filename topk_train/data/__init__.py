"""Readers, featurising and datasets."""
