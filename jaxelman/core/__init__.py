"""What every part shares: activations, checks, result codes, batches and small matrices."""
