"""Connects a study to `schuss.cluster`: the code for the user's machine, and the programs for the head."""
