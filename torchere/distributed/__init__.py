"""The process group, its collectives, and noticing ranks that are out of step."""
