"""How a batch of members is run: packing, closures, tiles, threads and small linear algebra."""
