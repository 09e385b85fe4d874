"""Importing graphs: `spec` and `tables` read what the user gives, and `pipeline` runs the steps as tasks."""
