"""File formats that describe a whole graph."""
