"""Four kernels against this machine's bandwidth and FMA peak."""

from common import FIVE_GRAPHS, table

table("roofline", "roofline --budget 0.3", FIVE_GRAPHS[:4])
