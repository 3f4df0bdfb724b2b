"""Measurements of the workbench itself. `make gpu-check` runs them all; docs/performance.md reports them."""
