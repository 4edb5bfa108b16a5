"""Public data sets, their folders and downloads, and generated graphs."""
