from helpers.maths import double

__all__ = ["double"]
