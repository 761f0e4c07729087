"""Changing a model's resolution, and measuring what that costs."""
