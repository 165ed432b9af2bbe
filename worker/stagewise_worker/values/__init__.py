"""Arguments and results as pickles, and where those are stored."""
