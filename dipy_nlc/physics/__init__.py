"""Signal equations, the Bessel function, the distribution and the losses."""
