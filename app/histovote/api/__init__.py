"""The calls at the top of the package, one to a module. The commands parse their options and make these calls."""
