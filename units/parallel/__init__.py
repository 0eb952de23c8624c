"""Training one network on several processes, each with a slice of every batch."""
