"""Follows a folder of readings for months, and keeps tables, a summary and a report up to date."""
