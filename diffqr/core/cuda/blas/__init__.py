"""Products and triangular solves."""
