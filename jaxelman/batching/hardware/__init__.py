"""Where a batch runs: the planned device, threads, shards and hosts."""
