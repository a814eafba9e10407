"""Estimators: from readings to the voltage at every node. base.py has the interface, store.py the table."""
