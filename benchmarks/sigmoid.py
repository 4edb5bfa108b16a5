"""The embedding kernel against torch's best unfused route."""

from common import FIVE_GRAPHS, TORCH, table

table("sigmoid", f"sigmoid {TORCH}", FIVE_GRAPHS)
