"""Presents a study's results as tables, pictures and advice. It only reads the journal."""
