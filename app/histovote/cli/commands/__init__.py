"""The commands, in a module for each kind of work."""
