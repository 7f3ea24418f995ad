"""The models, datasets, reweighters and records that a task can name by a short name."""
