"""Scoring models on the tasks of leaderboards, beside the published results."""
