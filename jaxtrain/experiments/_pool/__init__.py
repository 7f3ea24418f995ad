"""The task pool: a table in SQLite or PostgreSQL, its workers, and its trainer."""
