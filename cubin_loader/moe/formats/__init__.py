"""Weight formats, one file each. `table.py` lists them, and `base.py` says what each answers."""
