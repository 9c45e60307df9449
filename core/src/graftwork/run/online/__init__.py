"""Where an online run's groups come from: this process, or explorers behind a buffer."""
