"""The machine's own process: it takes attempts, runs their calls in a runner, and records what happens."""
