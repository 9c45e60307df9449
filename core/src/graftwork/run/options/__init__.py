"""From flags, YAML and keywords to a checked recipe."""
