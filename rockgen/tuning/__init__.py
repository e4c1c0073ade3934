"""The tuner, and the picture of the key tiles. The database is the driver's."""

SPACES = ("quick", "full", "exhaustive")
