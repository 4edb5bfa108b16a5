"""Pickles of version 1 name this package. See `fusedgnn.nn.stored`."""
