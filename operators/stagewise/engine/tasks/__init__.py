"""One task's journal: what it adds up to, and which record comes next."""
