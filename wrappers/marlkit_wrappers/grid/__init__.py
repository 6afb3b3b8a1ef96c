"""Grid worlds with ma-gym's rules, as Numba kernels over a batch."""
