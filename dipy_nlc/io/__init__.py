"""Reading and writing images, b-values and sidecars."""
