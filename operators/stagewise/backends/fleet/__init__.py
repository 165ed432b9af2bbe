"""Machines that stay warm and run whatever is placed on them."""
