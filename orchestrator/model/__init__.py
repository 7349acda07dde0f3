"""What a study is made of: its trials, their reports and its goal."""
