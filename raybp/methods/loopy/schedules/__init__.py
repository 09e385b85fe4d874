"""The built-in schedules, a module each. raybp.schedules lists them by name."""
