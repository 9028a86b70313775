"""Small tasks that need memory."""
