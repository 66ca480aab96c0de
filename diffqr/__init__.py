"""Fast, differentiable QR for torch, CuPy, JAX and NumPy."""

import pkgutil

# In a checkout, the compiled launcher lies in the installed copy of the package.
__path__ = pkgutil.extend_path(__path__, __name__)
