"""Backends run step programs. They know operations and a loop: no model, scheme or derivative."""
