"""`gl.torch_op`: a kernel as a PyTorch operator. Only a call of that imports PyTorch."""
