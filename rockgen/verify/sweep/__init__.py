"""What is behind rockgen-sweep: drawing samples, checking them in worker processes, and shrinking failures."""
