"""Tables, summaries and reports."""
