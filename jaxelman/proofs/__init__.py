"""Certificates, checked on the host with outward rounding."""
