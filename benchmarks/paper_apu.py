"""The APU paper's findings, on modelled devices."""

from common import paper

paper("apu")
