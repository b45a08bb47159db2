"""Callbacks, which `conf/callbacks` selects."""
