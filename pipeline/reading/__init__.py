"""From sampled items to batches, and priorities back."""
