"""Which workgroup takes which query tile."""
