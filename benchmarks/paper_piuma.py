"""The findings of the PIUMA paper beside ours."""

from common import paper

paper("piuma")
