"""Builds a pod. It does no I/O."""
