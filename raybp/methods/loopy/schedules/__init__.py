"""The built-in schedules. raybp.schedules lists them by name."""
