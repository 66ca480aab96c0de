"""QR and its relatives."""
