"""Histories: what happened to a sandbox, told as a timeline."""
