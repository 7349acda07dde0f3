"""Stores a study's journal and files in a folder or a bucket."""
