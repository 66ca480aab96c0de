"""What the benchmark measures: a folder for each family, and a file for each other subject."""
