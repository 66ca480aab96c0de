"""QR, its relatives, and least squares."""
