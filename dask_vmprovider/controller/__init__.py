"""The cluster's state, and every decision to launch, drain or delete.

``core.Controller`` decides and does no I/O. ``loop.ControlLoop`` gives it threads. Everyone else
sends ``commands`` and reads a ``snapshot``.
"""
