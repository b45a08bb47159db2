"""The second stage: pools candidates from several sources, and orders them by their evidence."""
