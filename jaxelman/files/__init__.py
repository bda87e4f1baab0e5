"""What is read and written: saved models, model files, tables and the built-in examples."""
