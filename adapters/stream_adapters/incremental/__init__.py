"""What the class-incremental methods share. See docs/new-classes.md."""
