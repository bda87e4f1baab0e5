"""What `jaxelman analyze` computes, and how it prints: as text, as JSON and as a figure."""
