"""Reading XLA's HLO text into records."""
