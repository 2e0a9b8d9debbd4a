"""Passes over data that take no step: the first trial of a model, evaluation and prediction."""
