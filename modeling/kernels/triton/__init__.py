"""The Triton kernels. With TRITON_INTERPRET=1 they run on the CPU."""
