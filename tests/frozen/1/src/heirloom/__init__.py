"""A plugin of each common kind, written for Graftwork 1.0."""
