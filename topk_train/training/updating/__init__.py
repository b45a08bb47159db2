"""`init_from` as an update: what a model remembers for it, which rows it trains on, and changes to the labels."""
