"""The one place that gives columns their roles, and keeps the reason for each."""
