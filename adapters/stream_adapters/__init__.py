"""Learners and the parts they are made of."""
