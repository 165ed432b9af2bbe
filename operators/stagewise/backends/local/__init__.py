"""`Local`: machines that are processes on the triggerer's host."""
