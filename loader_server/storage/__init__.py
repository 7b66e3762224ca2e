"""Where files lie: on this machine, at a URL, or in an archive."""
