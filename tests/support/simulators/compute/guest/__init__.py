"""What runs inside a simulated VM: its first process, and the stand-ins on its PATH."""
