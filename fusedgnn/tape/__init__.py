"""The tape, and the way from it to programs. Nothing here holds a tensor.

calls -> ops -> nodes -> rewrites -> regions -> lowering
"""
