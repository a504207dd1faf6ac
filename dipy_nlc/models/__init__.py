"""The signal models, one in each file, and what derives from their description."""
