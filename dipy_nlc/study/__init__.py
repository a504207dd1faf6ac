"""Running a task on one scan or a thousand: jobs, workers, resuming and tables."""
