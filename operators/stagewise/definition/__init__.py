"""What the author of a DAG has declared."""
