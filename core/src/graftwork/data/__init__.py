"""Files to rows to tokens."""
