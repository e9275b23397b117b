"""Opening slides, and reading their pixels."""
