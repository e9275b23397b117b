"""Recipes, and the settings that they hold."""
