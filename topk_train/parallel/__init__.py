"""Collectives and label sharding."""
