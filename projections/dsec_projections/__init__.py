"""The DuckDB projection of the log, and the queries that it answers."""
