"""The commands that look at a server or a finished run."""
