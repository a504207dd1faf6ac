"""One DIPY workflow per command."""
