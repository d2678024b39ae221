"""Checks and measurements that users can run on their own hardware."""
