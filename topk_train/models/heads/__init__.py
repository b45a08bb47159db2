"""Heads own the label vectors and find each row's candidates."""
