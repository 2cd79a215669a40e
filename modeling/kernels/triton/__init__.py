"""The Triton kernels. With TRITON_INTERPRET=1 they run on the CPU.

The operations that layers call have the module and function names of `kernels.reference`. Attention backends call those
in `attention`, `sparse` and `recurrent`.
"""
