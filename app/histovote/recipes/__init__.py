"""The steps that every recipe shares: storing tiles, splitting them, reporting and publishing."""
