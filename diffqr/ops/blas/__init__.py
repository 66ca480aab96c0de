"""Products and triangular solves, on which every factorisation stands."""
