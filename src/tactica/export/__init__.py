"""Writes an engine as a C project, which runs with no Python."""
