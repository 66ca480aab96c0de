"""One module for each kernel: chooses its instance, and adds its launch to a program."""
