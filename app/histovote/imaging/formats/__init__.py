"""One reader for each kind of source. Each returns a Header, and decodes nothing until that is asked to."""
