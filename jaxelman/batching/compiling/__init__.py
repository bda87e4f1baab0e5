"""From functions to programs: tracing, rewriting, counting their work, and compiling."""
