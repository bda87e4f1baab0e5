"""How a batch of members is run: packing, closures, tiles, threads and small linear algebra."""

from .hardware.target import plan_name

__all__ = ["plan_name"]
