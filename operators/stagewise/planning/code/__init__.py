"""Finds and packs the code that a stage needs on a machine."""
