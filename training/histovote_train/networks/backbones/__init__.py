"""The backbones, and the table that names them."""
