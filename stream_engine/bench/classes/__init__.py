"""The class-incremental and few-shot protocols: classes come in tasks, and all so far are scored."""
