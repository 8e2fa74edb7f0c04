"""What each `model_type` means. `table.py` has a row for each, in the terms of `base.py`."""
