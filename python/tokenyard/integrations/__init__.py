"""Adapters for frameworks. Each is imported on its own, and needs its framework installed."""
