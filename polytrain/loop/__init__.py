"""One call of `fit`. Start reading at `fit.py`."""
