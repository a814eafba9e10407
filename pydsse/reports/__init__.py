"""Self-contained HTML pages. Only these load plotly and jinja2."""
