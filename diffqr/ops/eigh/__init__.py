"""The eigendecomposition of Hermitian matrices, and functions of them."""
