"""DIPY models and their fit objects."""
