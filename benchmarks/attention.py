"""Attention in 4 heads, forward and backward, against gather and scatter, where that fits in memory."""

from common import FIVE_GRAPHS, table

table("attention", "attention --backward", FIVE_GRAPHS)
