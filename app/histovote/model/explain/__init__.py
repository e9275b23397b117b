"""Evidence maps: where in an image the members found a class."""
