"""Compiled CPU loops, each with a plain-torch twin that serves GPUs and tests."""
