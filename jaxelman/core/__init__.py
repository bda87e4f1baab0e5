"""What every part shares: argument checks, result codes, declared fields and progress."""
