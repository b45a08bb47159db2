"""One thin module per command; the only package that knows Hydra."""
