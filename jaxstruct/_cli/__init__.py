"""The commands. They turn flags into studies and calls, and print the reports."""
