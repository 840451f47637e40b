"""What a run leaves behind and tells its user."""
