"""Out-of-distribution tests, which reject tiles that a model does not know."""
