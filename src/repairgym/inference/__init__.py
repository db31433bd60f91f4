"""Spends compute at test time: verifiers, search, selection and pipelines."""
