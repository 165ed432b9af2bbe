"""A machine's copies of `Cached` datasets."""
