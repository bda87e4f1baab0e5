"""Loops whose steps an accelerator fuses, many into one kernel."""
