"""Loading models, scoring sequences and sampling from the policy."""
