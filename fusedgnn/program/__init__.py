"""The program form: what is computed per edge and reduced per node, and its derivatives. It needs no torch."""
