"""The optional reward terms: how close a patch's changed lines are to the reference fix's."""
