"""The ways in. Flags, a Problem and the keywords of a call each give a spec, and a spec gives TOSA or rock IR."""
