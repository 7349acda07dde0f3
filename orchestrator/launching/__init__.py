"""What joins a study to `schuss.cluster`, on the laptop and on the head."""
