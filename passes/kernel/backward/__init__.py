"""The backward pass: its parts, and its main loops."""
