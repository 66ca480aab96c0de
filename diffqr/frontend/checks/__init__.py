"""Checking a function's arrays and options."""
