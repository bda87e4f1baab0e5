"""Arithmetic with outward rounding, on the host, for proofs."""
