"""The training library. Start with `fit.py` for a whole run, and with `module.py` for one step."""
