"""Finding tiles that are copies of each other."""
