"""The network, its training and the three estimators."""
