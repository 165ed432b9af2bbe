"""A module that sets a variable as it is imported."""

import os

os.environ["PARITY_IMPORTED"] = "yes"
NAME = "late"
