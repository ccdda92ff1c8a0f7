"""The built-in agents, and the parts to build your own from."""
