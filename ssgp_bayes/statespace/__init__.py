"""State-space forms of kernels: closed-form transitions, and their sums and products."""
