"""A corpus on disk: its format, and reading it as blocks."""
