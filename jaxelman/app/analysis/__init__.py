"""What `jaxelman analyze` and `continue` report, and how: as text, as JSON and as a figure."""
