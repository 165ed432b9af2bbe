"""Reaching a cluster's API."""
