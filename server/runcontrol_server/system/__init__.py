"""Plumbing close to the interpreter and the kernel. It knows nothing of sessions or runs."""
