"""What the watchers of a stage or of a capacity share."""
