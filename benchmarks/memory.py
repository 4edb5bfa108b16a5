"""What attention holds beside its inputs and outputs, at any width."""

from common import TWITTER, table

table("memory", "attention --backward --widths 32,64,128,256,512 --memory --peers none --budget 0", TWITTER)
