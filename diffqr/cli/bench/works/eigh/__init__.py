"""The measures of `eigh`."""
