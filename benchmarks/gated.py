"""A message that is no built-in, forward and backward, and the time that its first call takes."""

from common import TWITTER, table

table("gated", "gated --backward", TWITTER)
