"""Fitting temperatures, conformal sets and rejection limits."""
