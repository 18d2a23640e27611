"""File readers and writers, paths, atomic writes and locks."""
