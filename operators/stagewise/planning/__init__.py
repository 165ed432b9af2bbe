"""What `plan` does: turn a function, its options and its inputs into objects in the store."""
