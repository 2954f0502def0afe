"""The rules for sessions, graphs, jobs and runs."""
