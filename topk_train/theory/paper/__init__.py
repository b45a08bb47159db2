"""The experiments of `python -m topk_train paper`: the paper's three pictures, and two studies on known p."""
