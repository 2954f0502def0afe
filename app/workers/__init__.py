"""Worker processes: supervision, messages, queues and batching."""
