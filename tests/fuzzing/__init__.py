"""Fuzz targets for the parsers. `test_targets.py` is the quick, seeded run, and `__main__.py` the long one."""
