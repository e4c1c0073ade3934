"""Tiles in registers and in LDS, their movement and their products."""
