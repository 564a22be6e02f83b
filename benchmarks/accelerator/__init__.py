"""All that there is to measure on a GPU, in 25 minutes."""
