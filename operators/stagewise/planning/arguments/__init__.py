"""Turns a stage's inputs into each call's stored arguments."""
