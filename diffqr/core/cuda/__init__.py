"""The recipes of NVIDIA GPUs, by family, and the steps that choose their kernels."""
