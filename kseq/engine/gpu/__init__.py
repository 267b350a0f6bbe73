"""What both backends share about GPUs."""
