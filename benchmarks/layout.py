"""The force-layout kernel against gather and scatter, where that fits in memory."""

from common import FIVE_GRAPHS, table

table("layout", "layout", FIVE_GRAPHS)
