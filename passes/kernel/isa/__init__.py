"""What differs between instruction sets, and a kernel's frame."""
