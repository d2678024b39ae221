"""Architectures, their configs and presets."""
