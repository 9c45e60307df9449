"""Samplers that draw from a running inference server, each named by its entry point."""

__all__: list[str] = []
