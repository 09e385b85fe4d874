"""The compiled arithmetic of messages on trees."""
