"""Builds the DAG: the decorator, a stage's task group, its output, and the sources of files."""
