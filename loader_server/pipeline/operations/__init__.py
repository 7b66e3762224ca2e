"""What each op adds to a plan."""
