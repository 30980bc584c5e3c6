"""Re-execution: a fresh sandbox, the recorded steps done again, and their results compared."""
