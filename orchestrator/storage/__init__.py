"""What a study keeps: its journal, the history that the journal tells, and its files."""
