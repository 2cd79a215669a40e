"""The torch definitions of the kernels. They run on any device, and other implementations are tested against them."""
