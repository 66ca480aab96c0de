"""The recipes of the CPU. Its kernels take matrices of any size, so most recipes are one step."""
