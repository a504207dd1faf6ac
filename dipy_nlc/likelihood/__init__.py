"""The Bessel function, the non-central chi distribution and its losses."""
