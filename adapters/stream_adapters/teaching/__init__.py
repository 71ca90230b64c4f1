"""New classes from a few named frames, beside any label-free learner. See docs/new-classes.md."""
