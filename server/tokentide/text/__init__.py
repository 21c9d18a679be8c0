"""Tokenizing, chat templates, stop strings and detokenizing. Imports no torch."""
