"""Kernels for x86 processors. They are written in Python, in the terms of `language`, and compiled by LLVM.

A module that is named like one of `kernels.reference` holds the kernels for its definitions. Operations that have no
kernel here, and operands that a kernel does not take, run the definition.
"""
