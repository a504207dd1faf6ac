"""A scan, its acquisition, and their checks."""
