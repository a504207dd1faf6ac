"""Finding and undoing motion, lost signal and drift."""
