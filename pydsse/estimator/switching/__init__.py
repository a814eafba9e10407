"""Outages and switching that nothing reports. docs/events.md derives the model."""
