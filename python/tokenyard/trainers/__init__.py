"""The native layer inside other projects' trainers. Each module imports its trainer."""
