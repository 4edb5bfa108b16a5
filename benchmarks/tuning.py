"""The tuned schedules against the default ones."""

from common import FIVE_GRAPHS, table

table("tuning", "spmm --tuned --peers none", FIVE_GRAPHS)
